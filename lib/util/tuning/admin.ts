/** Collecting the counts and problems of an application's queues. Times are in milliseconds. */
export const SURVEY = {
  /** How long a survey waits for a lost connection, or for the database. */
  timeout: 5000,
  /** How soon it asks again about a queue of the application that was missing. */
  missingQueueTtl: 30_000,
  /** With no management API, how often it asks for the 80 or so delay queues that other processes may have made. */
  searchEvery: 900_000,
  /** An outbox whose oldest message has been due for this long needs a person. */
  outboxStuckAfter: 60_000,
} as const;

/** For the `warren` command, in milliseconds. */
export const CLI = {
  watchInterval: 2000,
  /** How long the broker has to take or refuse the largest body. */
  probeTimeout: 15_000,
  /** A provider that takes this long is probably waiting for a database. */
  slowProvider: 3000,
  /** A progress bar is drawn this often, for work of at least that many messages. */
  redrawAfter: 100,
  progressFrom: 500,
  /** Error messages may contain ids, and then there are as many errors as dead letters. */
  maxGroups: 1000,
} as const;

/** The dashboard's server. Times are in milliseconds. */
export const DASHBOARD = {
  /** How long all open pages are given the same counts. */
  countsTtl: 1500,
  progressEvery: 250,
  /** Fastify's own default. */
  maxRequestBytes: 1024 * 1024,
  pageSize: 50,
  maxGroups: 200,
  keysReported: 5,
  idsLogged: 50,
  /** A connection keeps this many indexes of dead letters, with this many messages in all, for this long. */
  maxIndexes: 3,
  maxIndexedLetters: 100_000,
  indexTtl: 600_000,
  /** A queue of up to this many dead letters is cheap to scan, so opening it does that if its index is older than this. */
  smallQueue: 1000,
  rescanSmallAfter: 5000,
} as const;
