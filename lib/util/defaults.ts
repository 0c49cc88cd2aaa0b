// Default values, and constants that several parts of the library share. Those of a single part are in ./tuning.

/** Times are in milliseconds. */
export const DEFAULTS = {
  namespace: 'warren',
  startupWait: 30_000,
  connectTimeout: 5000,
  heartbeat: 15_000,
  drainTimeout: 25_000,
  /** How long each step of closing waits for a broker that is blocked, silent or gone. */
  closeGrace: 1000,
  /** How long consumers wait for the application to start them before the log warns. */
  idleWarning: 5000,
  /** How many publishes `memory://` remembers: such an application may run for long, with nobody to read them. */
  memoryHistory: 10_000,
  /** How long after it refused a declaration the broker is asked again. */
  topologyRetry: 5000,
  /** How often what was made on first use is declared again while it is in use. */
  topologyRefresh: 60_000,
  /** How long one declaration may hold up the others after a reconnect. */
  declareWait: 500,
  /** The same for a classic queue at start-up, where a late refusal could no longer fail it. */
  startupDeclareWait: 5000,
  /** The most channels that declare at once on a new connection, and the work that is worth one more. */
  topologyChannels: 3,
  declarationsPerChannel: 16,
  /** How many answers about other applications' queues and exchanges are kept. */
  probeCacheSize: 1024,
  /** How many parsed content types are kept. */
  formatCacheSize: 256,
  /** How often an ordered queue that replaces another checks whether the old one is empty. */
  handoverPoll: 100,
  /** The new queue starts after the old one has been drained this many times, even if messages still arrive there. */
  handoverDrains: 10,
  /** How long a replaced queue is unbound again and again after the last sign of an old instance. It covers a rolling deploy. */
  unbindPeriod: 900_000,
  /** How long `pull` waits for a message that a partition has counted, and that another may have taken. */
  pullWait: 2000,
  publishTimeout: 30_000,
  requestTimeout: 10_000,
  prefetch: 100,
  /** What the prefetch of a queue without order grows to when its handlers are quick. */
  quickPrefetch: 1000,
  retry: { retries: 3, delay: 1000, factor: 2, maxDelay: 3_600_000, jitter: 0 },
  /** Bounds `context.retry()` on a handler that has no retry list. */
  attemptsWithoutPolicy: 25,
} as const;

/** A timer of at least `minDelay` milliseconds is armed up to `armAfter` later, if it is still wanted. */
export const DEADLINES = { minDelay: 1000, armAfter: 250 } as const;

/** Times are in milliseconds. */
export const LOGGING = {
  /** A throttled log repeats no message within this time, and shows no more than that many. */
  repeatAfter: 60_000,
  maxDistinct: 50,
  /** How many of an error's causes are described. */
  maxCauses: 5,
} as const;
