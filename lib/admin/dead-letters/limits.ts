const MiB = 2 ** 20;

/** Times are in milliseconds. */
export const BROWSING = {
  /** How long a call waits for another to finish with the queue. */
  lockWait: 30_000,
  /** The broker may free a crashed holder's lock a moment before it requeues that holder's messages. */
  takeoverPause: 200,
  /** Pages grow until they hold that many messages, or about that many bytes. */
  firstPage: 8,
  largestPage: 1000,
  pageBytes: 8 * MiB,
  /** To settle a message, the broker walks through all older ones that its channel holds. */
  heldPerChannel: 5000,
  mostChannels: 32,
  /** After each such silence, a reader asks whether another consumer has emptied the queue. */
  silence: 100,
  mostSilences: 50,
  /** How long a reader waits for requeued messages to show, in a queue with and without other consumers. */
  contestedRequeueWait: 1000,
  requeueWait: 5000,
  /** While a policy hides them, the lock is kept for at most this long, since they may also have expired. */
  longestHiding: 600_000,
  hidingPoll: 250,
  /** RabbitMQ 3 keeps the order of a nack of up to that many messages, and a quorum queue that of so many nacks. */
  largestOrderedNack: 32,
  nacksAtOnce: 16,
  /** `peek` reads this many more than it shows, since dead letters of several processes arrive slightly out of order. */
  readAhead: 100,
  /** The dead letters that are kept in memory for sorting. The others are read again in a further pass. */
  sortBytes: 64 * MiB,
  /** What may be held to make room in a queue that is over its length limit. */
  mostHeldBytes: 256 * MiB,
  /** What the objects of one message count as. */
  overheadBytes: 2048,
  /** How often in a row a full queue may refuse every copy. */
  mostRefusals: 20,
};
