import type { DeadLetterOptions } from '../consuming/outcome/options.js';
import type { QueueUse } from '../topology/plan/plan-queue.js';
import type { HandlingOptions } from './handler-options.js';

export type QueueKindName = 'events' | 'ticks' | 'streams' | 'dead-letters' | 'requests' | 'patterns';

/** All that differs between the kinds of queue that an application reads. */
export interface QueueKind extends QueueUse {
  /** What makes one, in errors. */
  label: string;
  /** Its messages are requests. Only a message with no caller is dead-lettered, to the shared parking queue. */
  servesRequests?: boolean;
  /** Its messages find their handler by the queue that they died in. */
  routesBySource?: boolean;
  /** Its messages name their handler in their body. */
  routesByPattern?: boolean;
  /**
   * At shutdown, it keeps running until the kinds with a lower rank have finished, because their handlers may call it.
   */
  drainRank: number;
  /** Which of the module's defaults apply to it. */
  consumerDefaults(all: HandlingOptions): HandlingOptions;
  deadLetterDefaults(all: DeadLetterOptions): DeadLetterOptions;
}

const all = <Options>(options: Options): Options => options;
const none = (): object => ({});

/** Without the place that dead letters go to. */
export const retriesOnly = ({ retry, retryIf, keepOrder }: DeadLetterOptions): DeadLetterOptions => ({
  retry,
  retryIf,
  keepOrder,
});

export const QUEUE_KINDS: Record<QueueKindName, QueueKind> = {
  events: { label: '@QueueConsumer', drainRank: 0, consumerDefaults: all, deadLetterDefaults: all },
  streams: {
    label: '@StreamConsumer',
    drainRank: 0,
    consumerDefaults: ({ timeout }) => ({ timeout }),
    deadLetterDefaults: (defaults) => ({ ...defaults, keepOrder: true }),
  },
  ticks: {
    label: '@CronConsumer',
    drainRank: 0,
    consumerDefaults: ({ timeout }) => ({ timeout }),
    deadLetterDefaults: all,
  },
  'dead-letters': {
    label: '@DeadLetterConsumer',
    role: 'dead-letter',
    routesBySource: true,
    drainRank: 0,
    consumerDefaults: all,
    // A default place could be the very queue that it reads.
    deadLetterDefaults: retriesOnly,
  },
  requests: {
    label: '@RpcHandler',
    role: 'plain',
    servesRequests: true,
    drainRank: 2,
    consumerDefaults: none,
    deadLetterDefaults: none,
  },
  patterns: {
    label: 'the patterns option',
    role: 'plain',
    isSharedWithNest: true,
    routesByPattern: true,
    drainRank: 1,
    consumerDefaults: ({ timeout }) => ({ timeout }),
    deadLetterDefaults: all,
  },
};
