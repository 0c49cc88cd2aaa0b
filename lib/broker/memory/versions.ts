export type MemoryVersion = '3.10' | '4.0' | '4.3';

/** Everything in which the modelled versions of RabbitMQ differ, besides the arguments that they know. */
export interface Traits {
  /** The release that the model was compared with. */
  readonly release: string;
  readonly maxBodySize: number;
  readonly maxHashWildcards: number;
  /** An `x-max-priority` of 0 is raised to this value. */
  readonly leastMaxPriority: number;
  /** The broker keeps the death history beside the message, and does not read a client's `x-death`. */
  readonly ownsDeathHistory: boolean;
  /** A direct reply counts as routed, so `mandatory` never returns it. */
  readonly repliesAreRouted: boolean;
  /** A direct reply gets a delivery tag of its own. Otherwise it has the same tag as the next delivery. */
  readonly repliesTakeTags: boolean;
  /** A queue declared without `x-queue-type` gets it. */
  readonly fillsInQueueType: boolean;
  readonly keepsTransientExchanges: boolean;
  /** A commit fails when a queue that the transaction routed to has been deleted since. */
  readonly commitNeedsItsQueues: boolean;
  /**
   * A nack requeues a message without counting as a failed delivery, and a dead-lettered message keeps its count of
   * failures.
   */
  readonly tellsFailuresFromReturns: boolean;
  /** A cancel makes a classic queue expire its head and deliver, as a requeue does. */
  readonly cancelRunsQueue: boolean;
  /**
   * Only quorum queues time an ack out, by their own `x-consumer-timeout` if they have one: they take the message back and
   * cancel its consumer. Otherwise the channel does, for every queue, by closing.
   */
  readonly queuesTimeOutAcks: boolean;
  readonly quorum: {
    /** As a reply text spells the type. */
    readonly spelling: string;
    readonly defaultDeliveryLimit: number | undefined;
    readonly hasPriorities: boolean;
    readonly countsPropertyBytes: boolean;
    readonly purgesHeldDeadLetters: boolean;
    /** A single active consumer gives way to one of higher priority. */
    readonly preemptsActiveConsumer: boolean;
    /** Consumers are ordered by age and not by tag. That order decides whose messages are requeued first. */
    readonly ordersConsumersByAge: boolean;
    /**
     * Messages that overflow are dead-lettered newest first, and before any others that the same operation
     * dead-letters.
     */
    readonly reversesOverflow: boolean;
    /** A consumer's prefetch grows by one for each message that it requeues past the delivery limit. */
    readonly leaksCredit: boolean;
    /**
     * A queue that dead-letters into itself with `at-least-once` receives its own confirms, and notices when it becomes
     * full or has room again.
     */
    readonly hearsItself: boolean;
  };
  readonly stream: {
    /** A nack or reject gives credit as an ack does, and does not close the connection. */
    readonly takesNacks: boolean;
    /** It does not drop the dead letters that a queue sends at most once. */
    readonly takesDeadLetters: boolean;
    /** Headers named `x-…` are stored as annotations, which may nest. Bytes come back as text. */
    readonly hasAnnotations: boolean;
    /** `1h` and `60m` are the same `x-max-age`. */
    readonly comparesAges: boolean;
    /** Refusals are worded as in 3.10, where an offset that cannot be read crashes the channel. */
    readonly hasOldTexts: boolean;
  };
}

const MIB = 1024 * 1024;

export const TRAITS: Record<MemoryVersion, Traits> = {
  '3.10': {
    release: '3.10.8',
    maxBodySize: 128 * MIB,
    maxHashWildcards: Infinity,
    leastMaxPriority: 0,
    ownsDeathHistory: false,
    repliesAreRouted: false,
    repliesTakeTags: false,
    fillsInQueueType: false,
    keepsTransientExchanges: false,
    commitNeedsItsQueues: false,
    tellsFailuresFromReturns: false,
    cancelRunsQueue: false,
    queuesTimeOutAcks: false,
    quorum: {
      spelling: 'quorum',
      defaultDeliveryLimit: undefined,
      hasPriorities: false,
      countsPropertyBytes: false,
      purgesHeldDeadLetters: false,
      preemptsActiveConsumer: false,
      ordersConsumersByAge: false,
      reversesOverflow: true,
      leaksCredit: true,
      hearsItself: false,
    },
    stream: {
      takesNacks: false,
      takesDeadLetters: false,
      hasAnnotations: false,
      comparesAges: false,
      hasOldTexts: true,
    },
  },
  '4.0': {
    release: '4.0.5',
    maxBodySize: 16 * MIB,
    maxHashWildcards: Infinity,
    leastMaxPriority: 1,
    ownsDeathHistory: true,
    repliesAreRouted: false,
    repliesTakeTags: false,
    fillsInQueueType: true,
    keepsTransientExchanges: false,
    commitNeedsItsQueues: false,
    tellsFailuresFromReturns: false,
    cancelRunsQueue: true,
    queuesTimeOutAcks: false,
    quorum: {
      spelling: 'quorum',
      defaultDeliveryLimit: 20,
      hasPriorities: false,
      countsPropertyBytes: false,
      purgesHeldDeadLetters: false,
      preemptsActiveConsumer: true,
      ordersConsumersByAge: true,
      reversesOverflow: true,
      leaksCredit: false,
      hearsItself: true,
    },
    stream: { takesNacks: true, takesDeadLetters: true, hasAnnotations: true, comparesAges: false, hasOldTexts: false },
  },
  '4.3': {
    release: '4.3.6',
    maxBodySize: 16 * MIB,
    maxHashWildcards: 2,
    leastMaxPriority: 1,
    ownsDeathHistory: true,
    repliesAreRouted: true,
    repliesTakeTags: true,
    fillsInQueueType: true,
    keepsTransientExchanges: true,
    commitNeedsItsQueues: true,
    tellsFailuresFromReturns: true,
    cancelRunsQueue: true,
    queuesTimeOutAcks: true,
    quorum: {
      spelling: '<<"quorum">>',
      defaultDeliveryLimit: 20,
      hasPriorities: true,
      countsPropertyBytes: true,
      purgesHeldDeadLetters: true,
      preemptsActiveConsumer: true,
      ordersConsumersByAge: true,
      reversesOverflow: false,
      leaksCredit: false,
      hearsItself: true,
    },
    stream: { takesNacks: true, takesDeadLetters: true, hasAnnotations: true, comparesAges: true, hasOldTexts: false },
  },
};
