import type { MessageHandler, MsPattern } from '@nestjs/microservices';
import type { Invoke, Job } from '../../consuming/pipeline/job.js';
import { observePromise } from '../../consuming/pipeline/observe-result.js';
import type { Discovery } from '../discovery/discovery.js';
import type { FoundMethod } from '../discovery/scan-methods.js';
import { prepareHandler, type Microservice } from '../handler-internals.js';
import { RABBIT_TRANSPORT } from '../module/tokens.js';
import { MethodSteps } from './method-steps.js';

/** What the server lends to each run of a handler. */
export interface ProcessingHooks {
  start(context: unknown, run: () => Promise<void>): unknown;
  /** Absent when nobody listens. */
  end(): ((context: unknown) => void) | undefined;
}

/** Takes the handler for one pattern of a `@MessagePattern` or `@EventPattern` method. */
export type AddPattern = (
  method: FoundMethod,
  pattern: MsPattern,
  handler: MessageHandler,
  isEventHandler?: boolean,
  extras?: Record<string, unknown>,
) => void;

/** Has Nest build a handler around each method, with its guards, pipes, interceptors and filters, and runs it. */
export class NestHandlers {
  private readonly builders: (() => void)[] = [];
  private readonly handlers = new Map<FoundMethod['id'], MessageHandler>();

  constructor(
    private readonly hooks: ProcessingHooks,
    private readonly discovery: Discovery,
  ) {}

  async prepare(microservice: Microservice, methods: readonly FoundMethod[], addPattern: AddPattern): Promise<void> {
    for (const found of methods) {
      const build = await prepareHandler(microservice, found, new MethodSteps(found, this.discovery));
      const addHandler = (
        pattern: MsPattern,
        handler: MessageHandler,
        ...rest: [boolean?, Record<string, unknown>?]
      ) =>
        found.patterns.length > 0 ? addPattern(found, pattern, handler, ...rest) : this.handlers.set(found.id, handler);
      this.builders.push(() => build({ transportId: RABBIT_TRANSPORT, addHandler }));
    }
  }

  /** Just before consumers start, when the application has set all its global enhancers. */
  build(): void {
    for (const build of this.builders.splice(0)) build();
  }

  /** Looks the handler up on first use, since the plan is made before it is built. */
  invokerOf({ id }: FoundMethod): Invoke {
    let handler: MessageHandler | undefined;
    return (payload, context, job) => this.run((handler ??= this.handlers.get(id)!), payload, context, job);
  }

  run(handler: MessageHandler, payload: unknown, context: unknown, job: Job): void {
    const end = this.hooks.end();
    if (end) job.onEnd = () => end(context);
    let observed: Promise<void> | undefined;
    const started = this.hooks.start(context, () => (observed = observePromise(handler(payload, context), job)));
    if (started !== observed) Promise.resolve(started).catch((error: unknown) => job.error(error));
  }
}
