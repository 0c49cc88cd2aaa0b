import { keepingContext } from '../../util/async-context.js';
import { ignore } from '../../util/waiting.js';

export type Next = () => Promise<void>;

export interface Failure {
  kind: 'failed';
  /** What the handler threw. */
  thrown: unknown;
  /** What exception filters made of that. */
  filtered: unknown;
  /** A guard or pipe rejected the message. */
  isRefused: boolean;
}

/** How a handler ended. It is `skipped` when middleware never calls it. */
export type Ending = Failure | { kind: 'returned'; value: unknown } | { kind: 'completed' | 'skipped' };

export const failure = (thrown: unknown): Failure => ({ kind: 'failed', thrown, filtered: thrown, isRefused: false });

const SKIPPED: Ending = { kind: 'skipped' };

const call = (task: () => void): void => task();

/** A handler and the middleware around it. */
export interface Layered {
  /** How many layers there are. */
  readonly depth: number;
  /** The outermost is 0. */
  callLayer(index: number, next: Next): Promise<void>;
  callHandler(): void;
  /** The handler and its middleware have ended. */
  end(ending: Ending): void;
}

/** Runs one handler inside its middleware, which can add a failure but never hide one. */
export class MiddlewareRun {
  /** Runs a task in the async context of the innermost layer that was reached, so that logs carry what middleware has set. */
  inContext?: (task: () => void) => void;
  private ending = SKIPPED;
  /** Set while the handler runs. */
  private handler?: Promise<void>;
  private resolve: () => void = ignore;
  private reject: (thrown: unknown) => void = ignore;

  constructor(private readonly target: Layered) {}

  run(): void {
    Promise.resolve(this.enter(0)).then(
      () => this.leave(),
      (error: unknown) => this.leave(failure(error)),
    );
  }

  /** False if the handler is not running. */
  handlerEnded(ending: Ending): boolean {
    const { handler } = this;
    if (!handler) return false;
    this.handler = undefined;
    this.ending = ending;
    if (ending.kind !== 'failed') this.resolve();
    else {
      // The job reports the failure, whether or not the middleware listens.
      handler.catch(ignore);
      this.reject(ending.thrown);
    }
    return true;
  }

  private enter(index: number): Promise<void> {
    if (index > 0) this.inContext = keepingContext(call);
    if (index === this.target.depth) return this.handler ?? this.enterHandler();
    try {
      return this.target.callLayer(index, () => this.enter(index + 1));
    } catch (error) {
      return Promise.reject(error as Error);
    }
  }

  private enterHandler(): Promise<void> {
    const handler = (this.handler = new Promise<void>((resolve, reject) => {
      this.resolve = resolve;
      this.reject = reject;
    }));
    this.target.callHandler();
    return handler;
  }

  private leave(own?: Failure): void {
    // Middleware that did not await `next` must not have the message acked under its handler.
    if (this.handler) return void this.handler.catch(ignore).then(() => this.leave(own));
    const { ending, target, inContext = call } = this;
    const result = !own || (ending.kind === 'failed' && ending.thrown === own.thrown) ? ending : own;
    if (result.kind === 'failed') inContext(() => target.end(result));
    else target.end(result);
  }
}
