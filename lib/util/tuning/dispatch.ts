/** Reaching the keys behind those that wait. Times are in milliseconds. */
export const LOOK_AHEAD = {
  checkEvery: 250,
  /** The share of the prefetch from which it counts as full. */
  nearlyFull: 0.9,
  /** A prefetch is multiplied by at least `growth`, where there is room. A step below `minGrowth` is not worth taking. */
  growth: 4,
  minGrowth: 1.25,
  /** What a held message takes beside its body, and how many bodies its average follows. */
  overheadBytes: 1024,
  sizeSamples: 100,
  /** The shares of `consumerBytes` for look-ahead: one that each partition is sure of its part of, and one for whichever needs it. */
  ownShare: 0.25,
  commonShare: 0.6,
  shrinkAfter: 60_000,
  keysReported: 5,
} as const;

/** How often an instance that has work compares its partitions with its share, how often while no message arrives, and its longest pause between handovers. */
export const BALANCING = { checkInterval: 250, idleCheckInterval: 10_000, maxHandoverPause: 600_000 } as const;

/** The limits of `perKey`. Times are in milliseconds. */
export const PER_KEY = {
  /** After a takeover, a window up to this long is waited out. The starts of a longer one are saved. */
  shortWindow: 1000,
  /** A start is saved as happening this much later, which leaves it time to reach its method. */
  savedAhead: 250,
  /** While the broker blocks publishes, how often a key whose starts must be saved checks again. */
  blockedWait: 1000,
  /** Past this many starts in a window, those that are close together are counted as one group. */
  exactStarts: 32,
  /** How often idle keys are forgotten. */
  sweepInterval: 10_000,
  maxSweepInterval: 3_600_000,
} as const;

/** The tuning of rate limits. Times are in milliseconds. */
export const RATE_LIMIT = {
  largestMax: 1_000_000,
  /** The prefetch holds no more than can start in this time. */
  workAhead: 300_000,
  /**
   * The share of the window by which a counted start outlives it, and the share of that margin in which its permit is
   * valid.
   */
  margin: 0.05,
  usableMargin: 0.6,
  minMargin: 8,
  /** Only slow confirms or slow middleware make the margin longer than this. */
  usualMargin: 1000,
  maxRoundTrip: 60_000,
  /**
   * The pause after a start could not be counted, and how long a confirm may take before the health check reports it.
   */
  errorPause: 1000,
  notableWait: 10_000,
  /** The share of the window within which a refused instance asks again. */
  poll: 0.03,
  maxPollInterval: 60_000,
  /** The fewest steps in which a window's permits are taken. */
  rounds: 10,
  /** By how much a step grows again in each window, after permits have lapsed. */
  regrowth: 1.25,
  persistentFrom: 10_000,
} as const;
