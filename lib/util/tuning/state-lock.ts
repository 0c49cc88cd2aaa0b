/** The lock of a stream's group or a schedule. Times are in milliseconds. */
export const STATE_LOCK = {
  /** RabbitMQ needs at least this long to declare a connection dead, even with the shortest heartbeat. */
  lease: 2000,
  /** After this many renewals in a row that took longer than the lease, the log and health say so. */
  lateRenewalsUntilWarning: 3,
  /** What the lock's queue asks for, so that an idle holder seldom has to write. */
  ackTimeout: 86_400_000,
  /** How long a confirmed record may take to come back to its holder. */
  recordTimeout: 10_000,
  /** A transaction waits out an alarm, since giving up would leave its outcome unknown. */
  transactionTimeout: 86_400_000,
  /** How long a holder that leaves waits for its last commit. */
  lastCommitTimeout: 5000,
  /** How often a reader asks an empty queue for the copy, with a pause that grows by this much, and how many it takes. */
  copyReads: 6,
  copyReadPause: 10,
  maxCopies: 16,
} as const;
