/** What one part adds to the health report. */
export interface HealthFinding {
  /** A sentence with the cause and the cure. It makes the status `down`. */
  problem?: string;
  /** Shown beside `status`. Declare them in `RabbitHealth`. */
  fields?: object;
}

/** The parts that have a say in a connection's health. */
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
