import type { Clock } from '../../util/clock.js';
import { CRASHES } from '../../util/tuning/consuming.js';
import { Condition } from '../../util/waiting.js';

export interface TurnRequest {
  /** The highest goes first. */
  score: number;
  /** Whether all other work must have ended first, and none may start meanwhile. */
  isAlone: boolean;
  /** Whether the caller has reported itself with `started`. */
  isRunning: boolean;
}

/**
 * Makes suspect messages run one after another, across all the queues of a connection. It can also pause all other
 * event handlers while one runs.
 */
export class Isolation {
  /** Called when isolation ends, so that consumers start their jobs again. */
  readonly listeners = new Set<() => void>();
  private running = 0;
  /** How many of the running or waiting suspects must run alone. */
  private aloneCount = 0;
  private readonly line: { score: number; admit(): void }[] = [];
  private isTaken = false;
  private isClosed = false;
  private readonly state = new Condition();

  constructor(private readonly clock: Clock) {}

  /** No ordinary work may start while this is true. */
  get isWanted(): boolean {
    return this.aloneCount > 0;
  }

  started(): void {
    this.running++;
  }

  ended(): void {
    this.running--;
    this.state.changed();
  }

  async untilUnwanted(): Promise<void> {
    while (this.isWanted) await this.state.until(() => !this.isWanted);
  }

  /** Resolves when the turn begins, to the function that ends it. Further calls of that function do nothing. */
  async takeTurn({ score, isAlone, isRunning }: TurnRequest): Promise<() => void> {
    const { line, state, clock } = this;
    if (isAlone) this.aloneCount++;
    if (isRunning) this.ended();
    await new Promise<void>((admit) => {
      line.splice(line.findLastIndex((other) => other.score >= score) + 1, 0, { score, admit });
      this.admitNext();
    });
    // A handler that hangs must not stop the application for ever.
    if (isAlone) await state.until(() => this.running === 0 || this.isClosed, CRASHES.waitForOthers, clock);
    if (isRunning) this.started();
    let isOver = false;
    return () => {
      if (isOver) return;
      isOver = true;
      this.isTaken = false;
      this.admitNext();
      if (!isAlone || --this.aloneCount > 0) return;
      state.changed();
      for (const listener of this.listeners) listener();
    };
  }

  close(): void {
    this.isClosed = true;
    this.state.changed();
  }

  /** It waits for the end of the tick, so that suspects that arrive together are all in line. */
  private admitNext(): void {
    if (this.isTaken || this.line.length === 0) return;
    this.isTaken = true;
    this.clock.defer(() => this.line.shift()?.admit());
  }
}
