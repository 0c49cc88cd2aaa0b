import type { Callable } from '../consuming/pipeline/job.js';
import type { StreamStart } from '../consuming/stream/probe.js';
import type { Contract } from '../contracts/contract.js';
import { layered, refuse, within } from '../util/checks.js';
import type { DeadLetterOptions } from '../consuming/outcome/options.js';
import { RetrySchedule } from '../consuming/outcome/retry-schedule.js';
import type { RequestHandler } from '../rpc/request-job.js';
import type { ScheduleRule } from '../schedules/due-ticks.js';
import type { QueueOptions } from '../topology/plan/options.js';
import { noDatabase, type AttachedDatabase, type InboxOptions } from './database.js';
import type { HandlingOptions, QueueConsumerOptions } from './handler-options.js';
import { QUEUE_KINDS, retriesOnly, type QueueKindName } from './queue-kinds.js';

/** What a handler says of the stream that it reads. */
export interface StreamUse {
  queue: QueueOptions & { name: string };
  /** It gives the stream's name, and no options to declare it with. */
  isNameOnly: boolean;
  group?: string;
  from?: StreamStart;
}

/** One method's use of one queue. */
export interface HandlerSpec extends Callable {
  kind: QueueKindName;
  options: QueueConsumerOptions;
  deadLetter?: DeadLetterOptions;
  /** What a caller may know of a failure; nothing by default. */
  disclose?: RequestHandler['disclose'];
  contract?: Contract;
  inbox?: InboxOptions;
  /** Turns a decoded body into the payload, at once or in a promise. What it throws is never retried. */
  check?(payload: unknown): unknown;
  /** For dead letters: the queue that they left. */
  source?: string;
  /** For ticks: when they are due. */
  cron?: ScheduleRule;
  stream?: StreamUse;
}

/** A spec with the module's defaults under it. */
export interface PlannedHandler extends HandlerSpec {
  deadLetter: DeadLetterOptions;
  schedule: RetrySchedule;
  /** Its own options. A default never disagrees with another method on the queue. */
  stated: HandlingOptions;
}

export interface PlanDefaults {
  consumer?: HandlingOptions;
  deadLetter?: DeadLetterOptions;
}

export function withDefaults(spec: HandlerSpec, defaults: PlanDefaults): PlannedHandler {
  const kind = QUEUE_KINDS[spec.kind];
  const options = layered<QueueConsumerOptions>(kind.consumerDefaults(defaults.consumer ?? {}), spec.options);
  const inherited = kind.deadLetterDefaults(defaults.deadLetter ?? {});
  const isElsewhere = spec.deadLetter?.queue !== undefined || spec.deadLetter?.exchange !== undefined;
  const deadLetter = layered<DeadLetterOptions>(isElsewhere ? retriesOnly(inherited) : inherited, spec.deadLetter);

  if (options.batch && options.orderBy)
    refuse('batch and orderBy exclude each other. For ordered batches, use concurrency: 1.');
  if (options.ack === 'on-delivery' && new RetrySchedule(spec.deadLetter?.retry).retries > 0) {
    refuse("ack: 'on-delivery' allows one attempt, so retry would never apply. Remove one of them.");
  }
  if (deadLetter.routingKey !== undefined && deadLetter.exchange === undefined)
    refuse("@DeadLetter's routingKey needs an exchange. To name a queue, use queue.");
  return { ...spec, options, stated: spec.options, deadLetter, schedule: new RetrySchedule(deadLetter.retry) };
}

/** Puts the handler in a transaction, if it has `@Inbox`. */
export function withInbox(spec: HandlerSpec, database?: AttachedDatabase, defaults?: HandlingOptions): HandlerSpec {
  const { inbox } = spec;
  if (!inbox) return spec;
  return within(spec.name, () => {
    if (!database) throw noDatabase('@Inbox');
    const { batch, ack = 'on-success' } = layered<HandlingOptions>(
      QUEUE_KINDS[spec.kind].consumerDefaults(defaults ?? {}),
      spec.options,
    );
    if (batch) refuse('@Inbox excludes batch: each message has a transaction of its own.');
    if (ack !== 'on-success') refuse(`@Inbox excludes ack: '${ack}'. It acks after the commit.`);
    return { ...spec, around: database.inbox(inbox) };
  });
}
