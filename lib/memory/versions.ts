export type MemoryVersion = '3.10' | '4.3';

/** Everything in which the modelled versions of RabbitMQ differ, besides the arguments that they know. */
export interface Traits {
  readonly version: MemoryVersion;
  /** The release that the model was compared with. */
  readonly release: string;
  readonly maxBodySize: number;
  readonly maxHashWildcards: number;
  /** The broker keeps the death history beside the message, and does not read a client's `x-death`. */
  readonly ownsDeathHistory: boolean;
  /** A direct reply counts as routed, so `mandatory` never returns it. */
  readonly repliesAreRouted: boolean;
  /** A queue declared without `x-queue-type` gets it. */
  readonly fillsInQueueType: boolean;
  readonly keepsTransientExchanges: boolean;
  readonly quorum: {
    readonly defaultDeliveryLimit: number | undefined;
    readonly hasPriorities: boolean;
    /** Returns are counted in `x-acquired-count`, and only failures, which a nack is not, in `x-delivery-count`. */
    readonly tellsFailuresFromReturns: boolean;
    readonly countsPropertyBytes: boolean;
    readonly purgesHeldDeadLetters: boolean;
    /** A single active consumer gives way to one of higher priority. */
    readonly preemptsActiveConsumer: boolean;
    /** Consumers are known by their age, not by their tag, which decides whose messages return first. */
    readonly ordersConsumersByAge: boolean;
  };
}

const MIB = 1024 * 1024;

export const TRAITS: Record<MemoryVersion, Traits> = {
  '3.10': {
    version: '3.10',
    release: '3.10.8',
    maxBodySize: 128 * MIB,
    maxHashWildcards: Infinity,
    ownsDeathHistory: false,
    repliesAreRouted: false,
    fillsInQueueType: false,
    keepsTransientExchanges: false,
    quorum: {
      defaultDeliveryLimit: undefined,
      hasPriorities: false,
      tellsFailuresFromReturns: false,
      countsPropertyBytes: false,
      purgesHeldDeadLetters: false,
      preemptsActiveConsumer: false,
      ordersConsumersByAge: false,
    },
  },
  '4.3': {
    version: '4.3',
    release: '4.3.6',
    maxBodySize: 16 * MIB,
    maxHashWildcards: 2,
    ownsDeathHistory: true,
    repliesAreRouted: true,
    fillsInQueueType: true,
    keepsTransientExchanges: true,
    quorum: {
      defaultDeliveryLimit: 20,
      hasPriorities: true,
      tellsFailuresFromReturns: true,
      countsPropertyBytes: true,
      purgesHeldDeadLetters: true,
      preemptsActiveConsumer: true,
      ordersConsumersByAge: true,
    },
  },
};
