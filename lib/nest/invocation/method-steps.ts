// Nest turns a handler's error into "Internal server error" before a transport sees it, yet retry rules and dead letters
// need the original, and need to know whether the method had been entered. These steps tell the job both.
import type { ArgumentsHost } from '@nestjs/common';
import { BaseRpcExceptionFilter, type MessageHandler } from '@nestjs/microservices';
import { catchError, defer, isObservable, mergeMap, of, throwError, type Observable } from 'rxjs';
import { jobOf } from '../../consuming/context.js';
import type { Job } from '../../consuming/pipeline/job.js';
import { isAsyncIterable, pacedBy } from '../../consuming/pipeline/observe-result.js';
import { failingOnNack } from '../../consuming/pipeline/returned-nack.js';
import { DISCOVERY } from '../discovery/declarations.js';
import type { Discovery } from '../discovery/discovery.js';
import type { FoundMethod } from '../discovery/scan-methods.js';
import type { Method } from '../discovery/wrap-method.js';
import { rpcHostOf, type Filters, type Steps } from '../handler-internals.js';
import { isRefusal } from './error-rules.js';

/** For the contexts of Nest's own patterns, which are Nest's class. */
const patternJobs = new WeakMap<object, Job>();
const filtered = new WeakSet<object>();

export const linkToJob = (context: object, job: Job): void => void patternJobs.set(context, job);

/** Whether one of the application's exception filters took the job's error. */
export const wasFiltered = (caught: NonNullable<Job['caught']>): boolean => filtered.has(caught);

const jobBehind = (context: object): Job => (jobOf(context) as Job | undefined) ?? patternJobs.get(context)!;

function runFilters(error: unknown, host: ArgumentsHost, all: Filters, isBeforeMethod: boolean): unknown {
  const job = jobBehind(host.getArgByIndex(1));
  // Of methods that share an event, one that failed outweighs one that refused.
  job.isRefused = (job.isRefused || !job.caught) && isBeforeMethod && isRefusal(error);
  job.caught = { error };
  const filter = all.filters.find(
    ({ exceptionMetatypes: types }) => types.length === 0 || types.some((type) => error instanceof type),
  );
  if (!filter) return throwError(() => error);
  filtered.add(job.caught);
  const answer = filter.func(error, host);
  return answer === undefined ? all.catch(error, host) : answer;
}

/** A filter may answer with a plain value or a promise, which Nest 11 fails on when the handler's result is a stream. */
const answerAsStream = (answer: () => unknown): Observable<unknown> =>
  defer(() => Promise.resolve(answer())).pipe(
    // The filter's own failure is not an answer for the caller to see.
    catchError((failure: unknown) => of(new BaseRpcExceptionFilter().handleUnknownError(failure, 'error'))),
    mergeMap((value) => (isObservable(value) ? value : of(value))),
  );

export class MethodSteps implements Steps {
  /** The contexts with which the method was entered. It is kept only if an enhancer can fail before that. */
  private readonly entered = new WeakSet<object>();
  private readonly publishes: boolean;
  /** `@DelayedPublish` finds the transaction of `@Inbox` through the context, which goes after the method's own parameters. */
  private readonly contextIndex?: number;

  constructor(
    private readonly found: FoundMethod,
    private readonly discovery: Discovery,
  ) {
    const { type, key, method, declarations } = found;
    const has = (wanted: string): boolean => declarations.some(({ decorator }) => decorator === wanted);
    this.publishes = has('DelayedPublish');
    if (!this.publishes || !has('Inbox')) return;
    const declared = Reflect.getMetadata('design:paramtypes', type.prototype as object, key) as unknown[] | undefined;
    this.contextIndex = Math.max(declared?.length ?? 0, (method as Method).length);
  }

  call(instance: object, parameters: unknown[], context: object, isEnhanced: boolean, isFirst: boolean): unknown {
    const job = jobBehind(context);
    if (isEnhanced) this.entered.add(context);
    // Nest injects nothing into what a factory or a value provides.
    if (this.publishes) Reflect.set(instance, DISCOVERY, this.discovery);
    if (this.contextIndex !== undefined) parameters[Math.max(this.contextIndex, parameters.length)] = context;
    const call = (): unknown => (instance as Record<string, Method>)[this.found.key]!.apply(instance, parameters);
    const result = isFirst ? job.enterMethod(call) : call();
    if (result instanceof Promise) job.pending = result;
    return result;
  }

  /** Interceptors and filters must see a generator's items and its error, not the generator. */
  outcomeOf(result: unknown, context: object, isEnhanced: boolean): unknown {
    if (isAsyncIterable(result) && !isObservable(result)) return pacedBy(jobBehind(context), result);
    // An interceptor could wrap a `Nack` before the job sees it.
    return isEnhanced ? failingOnNack(result) : result;
  }

  catching(...[pipeline, filters, isEnhanced]: Parameters<Steps['catching']>): MessageHandler {
    const handle = (error: unknown, payload: unknown, context: object): unknown =>
      runFilters(error, rpcHostOf([payload, context]), filters, isEnhanced && !this.entered.delete(context));
    return async (payload: unknown, context: object) => {
      try {
        const result = await pipeline(payload, context);
        if (!isObservable(result)) return result;
        return result.pipe(catchError((error) => answerAsStream(() => handle(error, payload, context))));
      } catch (error) {
        return handle(error, payload, context);
      }
    };
  }

  failedToResolve(error: unknown, host: ArgumentsHost, filters: Filters): unknown {
    return runFilters(error, host, filters, false);
  }
}
