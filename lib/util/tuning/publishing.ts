import { KiB } from '../limits.js';

/** Publishes, transactions and replies. Times are in milliseconds. */
export const SENDING = {
  /** For each exchange. It bounds the duplicates that a lost connection can cause. */
  maxUnconfirmed: 8192,
  /** Each takes a channel. */
  maxTransactions: 4,
  /** For calls through named exchanges. */
  requestChannels: 4,
  /** A body of this size is sent without a trial. */
  trustedBodySize: 4 * KiB,
  /** The most that one bundle of replies holds. A reply's length must fit two bytes. */
  repliesPerBundle: 64,
  maxBundledReplySize: 2 * KiB,
  destinationCacheSize: 50_000,
  /** How many addresses that returned a message are remembered. */
  unroutableCacheSize: 10_000,
  /** How many unconfirmed messages with one id are told apart by their addresses alone. */
  addressesPerId: 8,
  /** How far past its timeout a confirmed publish may wait for a young queue to be saved. */
  queueSaveGrace: 4000,
  /** The pause after a trial that had no channel. */
  trialPause: 100,
  /** Health is down after this many failed publishes in a row, for this long after the last. */
  failuresUntilDown: 3,
  failuresTtl: 30_000,
} as const;
