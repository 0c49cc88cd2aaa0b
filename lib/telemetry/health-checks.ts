/** What one part adds to the health report. */
export interface HealthFinding {
  /** A sentence that gives the cause and how to fix it. It makes the status `down`. */
  problem?: string;
  /** Shown beside `status`. Declare them in `RabbitHealth`. */
  fields?: object;
}

/** The checks that contribute to a connection's health report. */
export class HealthChecks {
  private readonly checks: (() => HealthFinding)[] = [];

  /** `check` runs at each probe, so it only reads what is already known. */
  add(check: () => HealthFinding): void {
    this.checks.push(check);
  }

  findings(): HealthFinding[] {
    return this.checks.map((check) => check());
  }
}
