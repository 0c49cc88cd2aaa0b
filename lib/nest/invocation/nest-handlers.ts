import type { MessageHandler } from '@nestjs/microservices';
import type { Invoke, Job } from '../../consuming/pipeline/job.js';
import { observePromise } from '../../consuming/pipeline/observe-result.js';
import { refuse } from '../../util/checks.js';
import { isEnhanced, parametersOf, type GlobalEnhancers } from '../internals.js';
import { CaptureScope, installCapture } from './error-capture.js';
import type { FoundMethod } from '../discovery/scan-methods.js';

/** What the server lends to each run of a handler. */
export interface ProcessingHooks {
  start(context: unknown, run: () => Promise<void>): unknown;
  /** Absent when nobody listens. */
  end(): ((context: unknown) => void) | undefined;
}

const hasEnhancers = ({ type, key, method }: FoundMethod): boolean =>
  isEnhanced(type) ||
  isEnhanced(method) ||
  parametersOf(type, key).some(({ pipes, factory }) => factory ?? pipes?.length);

/** Pairs each decorated method with the handler that Nest built around it: guards, pipes, interceptors and filters. */
export class NestHandlers {
  /** Those that are set on a hybrid application's microservice, out of its `ApplicationConfig`'s sight. */
  private extra?: GlobalEnhancers;
  private readonly unpaired = new Map<object, FoundMethod[]>();
  private readonly handlers = new Map<object, Map<object, MessageHandler>>();

  constructor(
    private readonly hooks: ProcessingHooks,
    private readonly globals: () => GlobalEnhancers,
  ) {}

  /** Before Nest registers its handlers. */
  expect(methods: readonly FoundMethod[], extra?: GlobalEnhancers): void {
    this.extra = extra;
    for (const found of methods) {
      installCapture(found);
      // An inherited method is registered once for each controller, and a method once for each pattern.
      const turns = Array.from({ length: Math.max(1, found.patterns.length) }, () => found);
      this.unpaired.set(found.extras!, [...(this.unpaired.get(found.extras!) ?? []), ...turns]);
    }
  }

  /** The method that this handler runs, if it is one that was expected. */
  pair(extras: object | undefined, handler: MessageHandler): FoundMethod | undefined {
    const found = extras && this.unpaired.get(extras)?.shift();
    if (found)
      this.handlers.set(
        found.type,
        (this.handlers.get(found.type) ?? new Map<object, MessageHandler>()).set(found.method, handler),
      );
    return found;
  }

  /** After Nest has registered its handlers. */
  checkPaired(): void {
    const names = new Set([...this.unpaired.values()].flat().map(({ name }) => name));
    if (names.size > 0)
      refuse(`This version of Nest handed over no handler for ${[...names].join(', ')}. Upgrade nestjs-warren.`);
  }

  /** Looks the handler up on first use, since the plan may be made before Nest registers it. */
  invokerOf(found: FoundMethod, needsEntry = true): Invoke {
    let invoke: Invoke | undefined;
    return (payload, context, job) => {
      if (!invoke) {
        const scope = this.scopeOf([found], needsEntry);
        const handler = this.handlers.get(found.type)!.get(found.method)!;
        invoke = (payload, context, job) => this.run(handler, scope, payload, context, job);
      }
      invoke(payload, context, job);
    };
  }

  /** Seeing the method entered costs an async context, and tells something only behind a guard, pipe or interceptor. */
  scopeOf(methods: readonly FoundMethod[], needsEntry = true): CaptureScope {
    const { filters, hasOthers } = this.globals();
    const isBehindEnhancer = hasOthers || this.extra?.hasOthers || methods.some(hasEnhancers);
    return new CaptureScope(methods, [...filters, ...(this.extra?.filters ?? [])], isBehindEnhancer, needsEntry);
  }

  run(handler: MessageHandler, scope: CaptureScope, payload: unknown, context: unknown, job: Job): void {
    const end = this.hooks.end();
    if (end) job.onEnd = () => end(context);
    let observed: Promise<void> | undefined;
    const started = this.hooks.start(
      context,
      () => (observed = scope.run(job, () => observePromise(handler(payload, context), job))),
    );
    if (started !== observed) Promise.resolve(started).catch((error: unknown) => job.error(error));
  }
}
