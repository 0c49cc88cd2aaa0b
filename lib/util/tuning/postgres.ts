import { MiB } from '../limits.js';

/** The outbox and the inbox. Times are in milliseconds. */
export const OUTBOX = {
  schema: 'warren',
  inboxRetention: 7 * 86_400_000,
  /** pg's own default, for a library that hides its pool. */
  poolSize: 10,
  /** Rows that one statement reads, moves or deletes. */
  batchSize: 1000,
  /** Rows and bytes between their read and their deletion. Bounds memory, and the duplicates that a crash causes. */
  maxRowsInFlight: 3000,
  maxBytesInFlight: 32 * MiB,
  /** How long the relay of a dead process keeps the others waiting. */
  lease: 5000,
  leaseRenewalInterval: 250,
  /** How long a relay with no work keeps the lease. */
  idleLeaseTime: 100,
  /** The pauses between polls: right after a write, under load, while another instance has the lease, and when idle. */
  pauseAfterWrite: 2,
  busyPause: 20,
  standbyPause: 50,
  poll: 1000,
  /** How long a refusal may be put down to a queue that is choosing a leader, or to a broker that has just restarted. */
  refusalGrace: 2500,
  restartGrace: 15_000,
  maxPublishBackoff: 1000,
  stuckRetryDelay: 600_000,
  /** How long each step of closing waits for the database or the broker. */
  closeTimeout: 2000,
  /** Bytes of an inbox id, well within what an index takes. */
  maxInboxIdBytes: 1024,
  /** How long a migration waits for a table's lock before it lets the writers go on, and how long it keeps trying. */
  migrationLockWait: 2000,
  migrationTimeout: 60_000,
  /** Deleted rows after which the relay vacuums its table. */
  vacuumAfter: 50_000,
} as const;
