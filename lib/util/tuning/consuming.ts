/** The tuning of consumers. Times are in milliseconds. */
export const CONSUMING = {
  /** How long acks may wait, to be sent together, while the broker has no need of them. */
  ackDelay: 10,
  /** This many acks are sent together. Fewer would cost a quorum queue more in writes, and more would leave it idle. */
  ackBatchSize: 50,
  /** RabbitMQ's own default, which holds until a queue states or shows another. */
  ackTimeout: 1_800_000,
  minAckTimeout: 200,
  /** A handler that ran for this share of the ack timeout is what caused it. */
  shareOfAckTimeout: 0.8,
  /** How much work a prefetch aims to hold beyond what runs, judged by at least this many handlers. */
  workAhead: 250,
  durationSamples: 8,
  /** A message that waits this long for a slot shows that the prefetch is too large. */
  slotWait: 1000,
  serialSlotWait: 10_000,
  /** A handler that takes no longer than this gets a prefetch of at least that, however few run at once. */
  fastHandler: 50,
  fastPrefetch: 100,
  /** How far an open breaker looks for a message that has not failed. */
  maxBreakerLookAhead: 16_384,
  /** How long a prefetch stays small after it has brought too many bytes. */
  byteLimitTtl: 60_000,
  /** What RabbitMQ 4 gives a quorum queue that states no delivery limit, and a limit that is as good as none. */
  brokerDeliveryLimit: 20,
  unlimitedDeliveries: 1_000_000,
  /** A queue with no dead-letter exchange drops a message at its limit, so the consumer parks it at this share of that. */
  shareOfDeliveryLimit: 0.75,
  /** How long a handler that runs on past its deadline keeps its slot. One that hangs must not for ever. */
  eventOvertime: 30_000,
  requestOvertime: 10_000,
  /** How long a channel stays open for the copies of its failed messages. */
  moveWait: 5000,
  /** When a consumer is renewed, a pause this long in the redeliveries means that the rest will not come. */
  redeliveryPause: 2000,
  /** The longest window of a rate limit, and cool-down of a breaker. */
  maxGateWait: 3_600_000,
  /** A copy that the broker does not take is tried again, and the topology is repaired after every so many failures. */
  maxCopyBackoff: 5000,
  repairEvery: 8,
  /** For how many exchanges a router remembers which bindings their messages can meet. */
  exchangeCacheSize: 1024,
  /** `idle()` waits for a batch whose `wait` is no longer. */
  shortBatchWait: 1000,
  /** How many requeued or failed messages a consumer remembers. */
  messageCacheSize: 50_000,
  /** An iterator that never waits would otherwise keep timers and sockets from their turn. */
  itemsPerTurn: 256,
  /** A consumer that lasted this long has its backoff reset. */
  stableAfter: 1000,
} as const;

/** Finding the message that crashes its process. Times are in milliseconds. */
export const CRASHES = {
  /** A message that has been requeued this often is a suspect. */
  suspectFrom: 2,
  /** What is added to its score by a crash, by a crash after its head start, and by a lost channel. */
  weights: { crash: 5, laterCrash: 2, lostChannel: 1 },
  /** The scores from which it gets a head start, runs alone, and is dead-lettered. */
  staggeredFrom: 5,
  aloneFrom: 10,
  deadLetterFrom: 20,
  /** The first head start, and what each further point of the score multiplies it by. */
  headStart: 2000,
  headStartGrowth: 2,
  /** Decoding is watched as well after this many consumers in a row have died. */
  watchDecodingFrom: 5,
  /** How long a suspect waits for running handlers to end. */
  waitForOthers: 60_000,
} as const;

/** What consumers keep in the broker. Times are in milliseconds. */
export const JOURNAL = {
  /** How long a journal has to answer. */
  timeout: 10_000,
  /** While publishes are blocked, how long an empty journal must deliver nothing before a read ends. */
  endOfReadSilence: 250,
  /** How long it keeps a crash score, and a retry past its due time. */
  retention: 7 * 86_400_000,
  /** Only a read deletes replaced entries. It follows as many writes as the last read found entries, within these bounds. */
  minWritesBetweenReads: 1000,
  maxWritesBetweenReads: 20_000,
  /** A shorter `defer` is not saved. */
  minSavedDefer: 1000,
} as const;

/** Dead-lettering, and browsing dead letters. Times are in milliseconds. */
export const DEAD_LETTERS = {
  /** A message that has been dead-lettered this many times goes to the shared parking queue. */
  maxDeaths: 10,
  /** How many `peekLimit` shows. */
  peekLimit: 10,
} as const;

/** For messages that no method of this instance takes. Times are in milliseconds. */
export const UNCLAIMED = {
  timeout: 300_000,
  /** An event is offered again at once this often for each instance, within those bounds, before its waits and after them. */
  quickOffers: { each: 3, least: 12, most: 150 },
  /** An event's wait is this multiple of its waits so far, and a request's pause is that share of its time so far. */
  eventBackoff: 2,
  requestBackoff: 0.25,
  minEventWait: 50,
  /** How long a request is offered to other instances, and the longest pause between two offers. */
  requestWait: 5000,
  maxRequestPause: 50,
  /** How long a count of the queue's consumers is believed. */
  consumerCountTtl: 5000,
  /** The pause after a handover that did not help. It doubles from the first value up to the second. */
  firstHandoverPause: 1000,
  handoverInterval: 30_000,
} as const;
