// Nest turns a handler's error into "Internal server error" before a transport sees it, yet retry rules and dead letters
// need the original. An interceptor would miss a guard's and cost CPU on every message. A filter sees them all for free,
// but only the first filter that matches runs. So ours stands first and matches only when none of the user's would.
// When one of theirs would, Nest still asks ours first, and the error is noted through async context.
// That context also tells whether the method had been entered. Only handlers that need one of the two pay for it.
import { AsyncLocalStorage } from 'node:async_hooks';
import { Catch, UseFilters, type ArgumentsHost, type RpcExceptionFilter, type Type } from '@nestjs/common';
import { isObservable, Observable, throwError } from 'rxjs';
import { jobOf } from '../../consuming/context.js';
import type { Job } from '../../consuming/pipeline/job.js';
import { isAsyncIterable, pacedBy } from '../../consuming/pipeline/observe-result.js';
import { failingOnNack } from '../../consuming/pipeline/returned-nack.js';
import type { FoundMethod } from '../discovery/scan-methods.js';
import { isAsyncGenerator, standInFor, type Method } from '../discovery/wrap-method.js';
import { errorsCaughtBy, filtersOn, isHttpRoute } from '../internals.js';
import { ensureContextArgument } from './context-argument.js';
import { isRefusal } from './error-rules.js';

/** The error classes of each filter; an empty list catches everything. */
export type FilterScopes = readonly (readonly Type[])[];

interface Run {
  job: Job;
  scopes: FilterScopes;
  captures: readonly Capture[];
  entered: Capture[];
}

const running = new AsyncLocalStorage<Run>();

export const isFiltered = (scopes: FilterScopes, error: unknown): boolean =>
  scopes.some((classes) => classes.length === 0 || classes.some((type) => error instanceof type));

/** An Observable may fail in another message's async context, or in none. Interceptors must see a generator's items, not the generator. */
function tieTo(run: Run, result: unknown): unknown {
  if (result instanceof Promise) return result.then((value) => tieTo(run, value));
  const source = isObservable(result) ? result : isAsyncIterable(result) ? pacedBy(run.job, result) : undefined;
  if (!source) return result;
  return new Observable((subscriber) =>
    source.subscribe({
      next: (value) => running.run(run, () => subscriber.next(value)),
      error: (error: unknown) => running.run(run, () => subscriber.error(error)),
      complete: () => running.run(run, () => subscriber.complete()),
    }),
  );
}

/** Our filter on one method, and the stand-in through which Nest calls that method. */
class Capture {
  readonly filter: RpcExceptionFilter;
  readonly standIn: Method;
  /** Once true it stays so: applications in one process share the method, and may differ in their filters. */
  needsContext: boolean;
  /** An interceptor may wrap or replace the method's result before the job sees it. It too stays true. */
  isBehindEnhancer = false;

  constructor({ type, key, method, patterns }: FoundMethod) {
    // HTTP or another transport may serve the method too, and must find its filters as they were.
    this.needsContext = patterns.length > 0 || isHttpRoute(method) || isAsyncGenerator(method);
    const matches = (error: unknown): boolean => {
      const run = this.currentRun();
      if (run) {
        const { job } = run;
        // Of methods that share an event, one that failed outweighs one that refused.
        job.isRefused = (job.isRefused || !job.caught) && !run.entered.includes(this) && isRefusal(error);
        job.caught = { error };
      }
      return run ? !isFiltered(run.scopes, error) : !this.needsContext;
    };

    @Catch({ [Symbol.hasInstance]: matches } as unknown as Type)
    class RabbitErrorCapture implements RpcExceptionFilter {
      catch(error: unknown, host: ArgumentsHost): Observable<never> {
        if (host.getType() !== 'rpc') throw error;
        const job = jobOf(host.getArgByIndex(1));
        if (job) job.caught = { error };
        return throwError(() => error);
      }
    }
    this.filter = new RabbitErrorCapture();

    const enter = (): Run | undefined => {
      const run = this.currentRun();
      // A second call is the handler's own.
      return run && !run.entered.includes(this) && run.entered.push(this) ? run : undefined;
    };
    const checked = (result: unknown): unknown => (this.isBehindEnhancer ? failingOnNack(result) : result);
    this.standIn = standInFor(method, function (...args) {
      const run = enter();
      const call = (): unknown => (method as Method).apply(this, args);
      if (!run) return checked(call());
      const result = checked(run.job.enterMethod(call));
      if (result instanceof Promise) run.job.pending = result;
      return tieTo(run, result);
    });
    // Nest tries the last filter first.
    UseFilters(this.filter)(type.prototype as object, key, { value: this.standIn });
  }

  private currentRun(): Run | undefined {
    const run = this.needsContext ? running.getStore() : undefined;
    return run?.captures.includes(this) ? run : undefined;
  }
}

/** By method, and by stand-in. */
const captures = new WeakMap<object, Capture>();

/** Must run before Nest builds the method's handler. */
export function installCapture(found: FoundMethod): void {
  if (captures.has(found.method)) return;
  const capture = new Capture(found);
  captures.set(found.method, capture).set(capture.standIn, capture);
  let owner = found.type.prototype as object;
  while (!Object.hasOwn(owner, found.key)) owner = Object.getPrototypeOf(owner) as object;
  Object.defineProperty(owner, found.key, { value: capture.standIn });
  ensureContextArgument(found, owner);
}

/** How Nest's handler for some methods is called, so that their errors reach the job. */
export class CaptureScope {
  readonly scopes: FilterScopes;
  private readonly captures: Capture[];

  /** `globals` are filter classes or instances. */
  constructor(
    methods: readonly FoundMethod[],
    globals: readonly object[],
    isBehindEnhancer: boolean,
    needsEntry: boolean,
  ) {
    this.captures = methods.map(({ method }) => captures.get(method)!);
    this.scopes = [...globals, ...methods.flatMap(({ type, method }) => [...filtersOn(type), ...filtersOn(method)])]
      .filter((filter) => !this.captures.some((capture) => capture.filter === filter))
      .map(errorsCaughtBy);
    for (const capture of this.captures) {
      capture.isBehindEnhancer ||= isBehindEnhancer;
      capture.needsContext ||= (needsEntry && isBehindEnhancer) || this.scopes.length > 0;
    }
  }

  run<T>(job: Job, call: () => T): T {
    // A rate limit is checked once more as the method is entered.
    if (job.isRateLimited) for (const capture of this.captures) capture.needsContext = true;
    if (!this.captures[0]!.needsContext) return call();
    return running.run({ job, scopes: this.scopes, captures: this.captures, entered: [] }, call);
  }
}
