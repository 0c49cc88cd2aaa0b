import { MiB } from '../limits.js';

/** Delayed messages and their relay. Times are in milliseconds. */
export const DELAYS = {
  /** What a relay takes from the due queue at once. It holds up to half of each until its time. */
  prefetch: 4000,
  maxUnsettledBytes: 64 * MiB,
  /** A message that has waited this long to be sent has its first queue chosen again. */
  notableWait: 500,
  /** How long a due message is retried before it is parked, for each kind of failure. */
  retryLimits: {
    unrouted: { total: 2500, maxWait: 1000 },
    refused: { total: 900_000, maxWait: 60_000 },
    // An application that may publish it can be down for a while.
    forbidden: { total: 86_400_000, maxWait: 300_000 },
  },
  /** How often a forbidden message is offered to the next relay before it waits. */
  offersToOtherRelays: 8,
  /** A relay that has work checks its backlog this often. */
  tick: 1000,
  /** A destination that has not confirmed within this many ticks counts as refusing. */
  confirmTimeoutTicks: 6,
  /**
   * RabbitMQ's flow control. Once a channel has the first number of messages unconfirmed at one queue, the broker may
   * read only the second number of further messages from it.
   */
  maxUnconfirmedAtQueue: 32,
  maxSentPastUnconfirmed: 199,
  /** For how long a forbidden or silent destination, and a missing exchange, are not tried again. */
  destinationBackoff: 10_000,
  missingExchangeBackoff: 500,
  /** The longest pause before asking again for a queue that this user could not have. */
  maxAccessBackoff: 60_000,
  /** How many times, and how far apart, a closing application checks that another one is relaying. */
  closingChecks: 3,
  closingCheckInterval: 25,
} as const;

/** `@CronConsumer`. Times are in milliseconds. */
export const SCHEDULES = {
  /** Once the oldest unsent tick is later than this, `missed` applies. It is above the default heartbeat timeout. */
  downtime: 60_000,
  /** Timers do not follow a clock that is set, or a machine that sleeps. */
  maxSleep: 3_600_000,
  /** The most in one transaction. */
  ticksPerTransaction: 100,
  tickCacheSize: 1000,
} as const;
