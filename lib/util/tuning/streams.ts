/** Reading streams. Times are in milliseconds. */
export const STREAMS = {
  /** The unfinished messages that a reader holds. If this many wait behind one key, the other keys wait too. */
  maxUnfinished: 2000,
  /** The prefetch until the size of the bodies is known, and at most. */
  firstPrefetch: 8,
  maxPrefetch: 2000,
  /** The share of `consumerBytes` that may be on its way from the broker. */
  feedShare: 0.125,
  /** Twice this is still below any ack timeout that RabbitMQ supports. */
  maxAckDelay: 20_000,
  /** How soon a finished message is in the stored position, and how long a reader that stops waits for that. */
  saveWithin: 100,
  lastSaveTimeout: 5000,
  /** How many messages a reader may take beyond its stored position. The limit follows its speed, within these bounds. */
  minAheadOfSaved: 64,
  maxAheadOfSaved: 8192,
  /** How long a probe waits for a stream that is known to have messages, and the most round trips that follow. */
  probeTimeout: 2000,
  probeRounds: 20,
  /** The pause between probes of a stream that does not deliver the message that was read last. */
  probeInterval: 3000,
  gapShownFor: 86_400_000,
} as const;
