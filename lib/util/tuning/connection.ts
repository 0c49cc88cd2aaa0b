import { KiB, MiB } from '../limits.js';

/** Connections and channels. Times are in milliseconds. */
export const CONNECTING = {
  /** A connection that ends sooner counts as a failed attempt, so that a flapping broker meets backoff. */
  stableAfter: 1000,
  maxBackoff: { afterLoss: 200, unreachable: 1000, afterRefusal: 5000 },
  /** Room for a turn's worth of small frames; past it, amqplib waits for the socket to drain. */
  socketBuffer: MiB,
  /** A channel's messages go to the socket at the end of the tick, or when they are this many or this large. */
  messagesPerWrite: 32,
  bytesPerWrite: 64 * KiB,
  /** A held event loop is named in the log if it lasted the shortest heartbeat, and ended shortly before a loss. */
  stallCheck: 500,
  notableStall: 1000,
  recentStall: 5000,
  /** How long a deleted queue stays away on RabbitMQ 3. */
  repairPause: 200,
  /**
   * How long RabbitMQ may take to write a new queue to disk, with a margin. Ra's directory of quorum queues is written
   * after 1 s, or after 3 s while queues are being deleted. In a Mnesia cluster the other nodes write theirs after 2 s.
   */
  queueSaveTime: 3250,
  credentialsTimeout: 15_000,
  minRenewalInterval: 250,
  renewalRetry: 5000,
  /** How often to check on callers that wait for a channel, and how long they wait while none becomes free. */
  channelCheckInterval: 100,
  channelWait: 5000,
  /** How long a commit, and a channel that may be one too many, wait for each other. */
  channelRiskWait: 1000,
  /** How long a closed channel still counts against the user's limit. */
  channelReleaseDelay: 50,
  /** How long a channel limit that the broker reported is trusted. */
  channelLimitTtl: 300_000,
} as const;
