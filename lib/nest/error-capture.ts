// Nest turns a handler's error into "Internal server error" before a transport sees it, yet retry rules and dead letters
// need the original. An interceptor would miss a guard's and cost CPU on every message. A filter sees them all for free,
// but only the first filter that matches runs. So ours stands first and matches only when none of the user's would.
// When one of theirs would, Nest still asks ours first, and the error is noted through async context: the one case that pays for it.
import { AsyncLocalStorage } from 'node:async_hooks';
import { Catch, type ArgumentsHost, type RpcExceptionFilter, type Type } from '@nestjs/common';
import { EXCEPTION_FILTERS_METADATA, FILTER_CATCH_EXCEPTIONS } from '@nestjs/common/constants.js';
import { throwError, type Observable } from 'rxjs';
import { jobOf } from '../consuming/context.js';
import type { Job } from '../consuming/job.js';
import type { FoundMethod } from './scan-methods.js';

/** The error classes of each filter; an empty list catches everything. */
export type FilterScopes = readonly (readonly Type[])[];

const running = new AsyncLocalStorage<{ job: Job; scopes: FilterScopes } | undefined>();

function capturingFilter(
  matchesOutsideContext: boolean,
  jobIn: (context: unknown) => Job | undefined,
): RpcExceptionFilter {
  class Unfiltered {
    static [Symbol.hasInstance](error: unknown): boolean {
      const current = running.getStore();
      if (!current) return matchesOutsideContext;
      current.job.caught = { error };
      return !current.scopes.some((types) => types.length === 0 || types.some((type) => error instanceof type));
    }
  }

  @Catch(Unfiltered)
  class RabbitErrorCapture implements RpcExceptionFilter {
    catch(error: unknown, host: ArgumentsHost): Observable<never> {
      const job = jobIn(host.getArgByIndex(1));
      if (job) job.caught = { error };
      return throwError(() => error);
    }
  }
  return new RabbitErrorCapture();
}

const FOR_OUR_HANDLERS = capturingFilter(true, jobOf);
/** Other transports may serve a pattern handler too, and must find their filters as they were. */
const FOR_PATTERNS = capturingFilter(false, () => undefined);

const filtersOn = (holder: object): object[] =>
  (Reflect.getMetadata(EXCEPTION_FILTERS_METADATA, holder) as object[] | undefined) ?? [];
const isOurs = (filter: object): boolean => filter === FOR_OUR_HANDLERS || filter === FOR_PATTERNS;

/** Must run before Nest builds the method's handler. Nest tries the last filter first. */
export function installCapture({ method, patterns }: FoundMethod): void {
  const filters = filtersOn(method).filter((filter) => !isOurs(filter));
  Reflect.defineMetadata(
    EXCEPTION_FILTERS_METADATA,
    [...filters, patterns.length > 0 ? FOR_PATTERNS : FOR_OUR_HANDLERS],
    method,
  );
}

/** `globals` are filter classes or instances. */
export function filterScopes(methods: readonly FoundMethod[], globals: readonly object[]): FilterScopes {
  return [...globals, ...methods.flatMap(({ type, method }) => [...filtersOn(type), ...filtersOn(method)])]
    .filter((filter) => !isOurs(filter))
    .map(
      (filter) =>
        (Reflect.getMetadata(FILTER_CATCH_EXCEPTIONS, typeof filter === 'function' ? filter : filter.constructor) as
          Type[] | undefined) ?? [],
    );
}

/** With no `scopes`, no other filter applies and no async context is needed. */
export function withCapture<T>(job: Job, scopes: FilterScopes | undefined, call: () => T): T {
  if (scopes) return running.run({ job, scopes }, call);
  // On the memory broker, a delivery may inherit the async context of the handler that published it.
  return running.getStore() ? running.run(undefined, call) : call();
}
