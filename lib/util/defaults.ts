// Default values and tuning constants, grouped by the part of the library that uses them.
import { KiB, MiB } from './limits.js';

/** Times are in milliseconds. */
export const CONNECTING = {
  /** A connection that ends sooner counts as a failed attempt, so that a flapping broker meets backoff. */
  stableAfter: 1000,
  longestBackoff: { afterLoss: 200, unreachable: 1000, afterRefusal: 5000 },
  /** Room for a turn's worth of small frames; past it, amqplib waits for the socket to drain. */
  socketBuffer: MiB,
  /** A channel's messages go to the socket at the end of the tick, or when they are this many or this large. */
  writesTogether: 32,
  bytesTogether: 64 * KiB,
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
  shortestRenewal: 250,
  renewalRetry: 5000,
  /** How often to check on callers that wait for a channel, and how long they wait while none becomes free. */
  channelCheck: 100,
  channelWait: 5000,
  /** How long a commit, and a channel that may be one too many, wait for each other. */
  channelRiskWait: 1000,
  /** How long a closed channel still counts against the user's limit. */
  channelCooling: 50,
  /** How long a channel limit that the broker reported is trusted. */
  channelLimitKept: 300_000,
} as const;

/** A timer of at least `shortest` milliseconds is armed up to `armAfter` later, if it is still wanted. */
export const DEADLINES = { shortest: 1000, armAfter: 250 } as const;

/** Times are in milliseconds. */
export const SENDING = {
  /** For each exchange. It bounds the duplicates that a lost connection can cause. */
  mostUnconfirmed: 8192,
  /** Each takes a channel. */
  transactionsAtOnce: 4,
  /** For calls through named exchanges. */
  requestChannels: 4,
  /** A body of this size is sent without a trial. */
  trustedBodySize: 4 * KiB,
  /** The most that one bundle of replies holds. A reply's length must fit two bytes. */
  repliesPerBundle: 64,
  largestBundledReply: 2 * KiB,
  destinationsKept: 50_000,
  /** How many addresses that returned a message are remembered. */
  unroutableKept: 10_000,
  /** How many unconfirmed messages with one id are told apart by their addresses alone. */
  addressesPerId: 8,
  /** How far past its timeout a confirmed publish may wait for a young queue to be saved. */
  savingOvertime: 4000,
  /** The pause after a trial that had no channel. */
  trialPause: 100,
  /** Health is down after this many failed publishes in a row, for this long after the last. */
  failuresUntilDown: 3,
  failuresKept: 30_000,
} as const;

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
  topologyPatience: 500,
  /** The same for a classic queue at start-up, where a late refusal could no longer fail it. */
  startupPatience: 5000,
  /** The most channels that declare at once on a new connection, and the work that is worth one more. */
  topologyChannels: 3,
  declarationsPerChannel: 16,
  /** How many answers about other applications' queues and exchanges are kept. */
  probesKept: 1024,
  /** How many parsed content types are kept. */
  formatsKept: 256,
  /** How often an ordered queue that replaces another checks whether the old one is empty. */
  handoverPoll: 100,
  /** The new queue starts after the old one has been drained this many times, even if messages still arrive there. */
  handoverDrains: 10,
  /** How long a replaced queue is unbound again and again after the last sign of an old instance. It covers a rolling deploy. */
  unbindingLasts: 900_000,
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

/** Times are in milliseconds. */
export const DELAYS = {
  /** What a relay takes from the due queue at once. It holds up to half of each until its time. */
  prefetch: 4000,
  mostUnsettledBytes: 64 * MiB,
  /** A message that has waited this long to be sent has its first queue chosen again. */
  notableWait: 500,
  /** How long a due message is retried before it is parked, for each kind of failure. */
  patience: {
    unrouted: { total: 2500, longestWait: 1000 },
    refused: { total: 900_000, longestWait: 60_000 },
    // An application that may publish it can be down for a while.
    forbidden: { total: 86_400_000, longestWait: 300_000 },
  },
  /** How often a forbidden message is offered to the next relay before it waits. */
  passes: 8,
  /** A relay that has work checks its backlog this often. */
  tick: 1000,
  /** A destination that has not confirmed within this many ticks counts as refusing. */
  silentTicks: 6,
  /** RabbitMQ's flow control: with that many unconfirmed at one queue, a channel is sure of only so many more messages. */
  mostStragglers: 32,
  mostPassing: 199,
  /** For how long a forbidden or silent destination, and a missing exchange, are not tried again. */
  destinationBackoff: 10_000,
  missingExchangeBackoff: 500,
  /** The longest pause before asking again for a queue that this user could not have. */
  askAgain: 60_000,
  /** How many times, and how far apart, a closing application checks that another one is relaying. */
  closingChecks: 3,
  closingCheckInterval: 25,
} as const;

/** Dead-lettering, and browsing dead letters. Times are in milliseconds. */
export const DEAD_LETTERS = {
  /** A message that has been dead-lettered this many times goes to the shared parking queue. */
  mostDeaths: 10,
  /** How many `peek` shows. */
  peek: 10,
} as const;

/** Times are in milliseconds. */
export const LOGGING = {
  /** A throttled log repeats no message within this time, and shows no more than that many. */
  repeatAfter: 60_000,
  mostDistinct: 50,
  /** How many of an error's causes are described. */
  mostCauses: 5,
} as const;

/** `MemoryBroker`. Times are in milliseconds. */
export const TEST_KIT = {
  idleTimeout: 4000,
  /** The messages that `published` keeps, and their bytes. */
  history: 100_000,
  historyBytes: 128 * MiB,
  /** Turns of the event loop to spin through before sleeping between checks. */
  eagerTurns: 50,
  /** How long a handler may make no progress before `advance` takes it to be waiting for the clock: at first, and again. */
  stall: 500,
  knownStall: 20,
} as const;

/** The tuning of consumers. Times are in milliseconds. */
export const CONSUMING = {
  /** How long acks may wait, to be sent together, while the broker has no need of them. */
  ackDelay: 10,
  /** This many go at once. Fewer would cost a quorum queue more in writes, and more would leave it idle. */
  acksTogether: 50,
  /** RabbitMQ's own default, which holds until a queue states or shows another. */
  ackTimeout: 1_800_000,
  shortestAckTimeout: 200,
  /** A handler that ran for this share of the ack timeout is what caused it. */
  shareOfAckTimeout: 0.8,
  /** How much work a prefetch aims to hold beyond what runs, judged by at least this many handlers. */
  workAhead: 250,
  paceSamples: 8,
  /** A message that waits this long for a slot shows that the prefetch is too large. */
  slotWait: 1000,
  serialSlotWait: 10_000,
  /** A handler that takes no longer than this gets a prefetch of at least that, however few run at once. */
  fastHandler: 50,
  fastPrefetch: 100,
  /** How far an open breaker looks for a message that has not failed. */
  longestLookAhead: 16_384,
  /** How long a prefetch stays small after it has brought too many bytes. */
  byteLimitHolds: 60_000,
  /** What RabbitMQ 4 gives a quorum queue that states no delivery limit, and a limit that is as good as none. */
  brokerDeliveryLimit: 20,
  unreachableDeliveries: 1_000_000,
  /** A queue with no dead-letter exchange drops a message at its limit, so the consumer parks it at this share of that. */
  shareOfDeliveryLimit: 0.75,
  /** How long a handler that runs on past its deadline keeps its slot. One that hangs must not for ever. */
  eventOvertime: 30_000,
  requestOvertime: 10_000,
  /** How long a channel stays open for the copies of its failed messages. */
  moveWait: 5000,
  /** When a consumer is renewed, a pause this long in the redeliveries means that the rest will not come. */
  redeliveryPause: 2000,
  /** The longest window of a rate limit, and cool-down of a breaker. */
  longestGateWait: 3_600_000,
  /** A copy that the broker does not take is tried again, and the topology is repaired after every so many failures. */
  longestCopyBackoff: 5000,
  repairEvery: 8,
  /** For how many exchanges a router remembers which bindings their messages can meet. */
  exchangesKept: 1024,
  /** `idle()` waits for a batch whose `wait` is no longer. */
  shortBatchWait: 1000,
  /** How many requeued or failed messages a consumer remembers. */
  remembered: 50_000,
  /** An iterator that never waits would otherwise keep timers and sockets from their turn. */
  itemsPerTurn: 256,
  /** A consumer that lasted this long has its backoff reset. */
  stableAfter: 1000,
} as const;

/** Finding the message that crashes its process. Times are in milliseconds. */
export const CRASHES = {
  /** A message that has been requeued this often is a suspect. */
  suspectFrom: 2,
  /** What is added to its score by a crash, by a crash after its head start, and by a lost channel. */
  weights: { crash: 5, laterCrash: 2, lostChannel: 1 },
  /** The scores from which it gets a head start, runs alone, and is dead-lettered. */
  staggeredFrom: 5,
  aloneFrom: 10,
  deadLetterFrom: 20,
  /** The first head start, and what each further point of the score multiplies it by. */
  headStart: 2000,
  headStartGrowth: 2,
  /** Decoding is watched as well after this many consumers in a row have died. */
  watchDecodingFrom: 5,
  /** How long a suspect waits for running handlers to end. */
  waitForOthers: 60_000,
} as const;

/** What consumers keep in the broker. Times are in milliseconds. */
export const JOURNAL = {
  /** How long a journal has to answer. */
  patience: 10_000,
  /** While publishes are blocked, how long an empty journal must deliver nothing before a read ends. */
  silence: 250,
  /** How long it keeps a crash score, and a retry past its due time. */
  kept: 7 * 86_400_000,
  /** Only a read deletes replaced entries. It follows as many writes as the last read found entries, within these bounds. */
  writesBetweenReads: 1000,
  mostWritesBetweenReads: 20_000,
  /** A shorter `defer` is not saved. */
  shortestSavedDefer: 1000,
} as const;

/** The lock of a stream's group or a schedule. Times are in milliseconds. */
export const STATE_LOCK = {
  /** RabbitMQ needs at least this long to declare a connection dead, even with the shortest heartbeat. */
  lease: 2000,
  /** After this many renewals in a row that took longer than the lease, the log and health say so. */
  lateProbes: 3,
  /** What the lock's queue asks for, so that an idle holder seldom has to write. */
  ackTimeout: 86_400_000,
  /** How long a confirmed record may take to come back to its holder. */
  arrival: 10_000,
  /** A transaction waits out an alarm, since giving up would leave its outcome unknown. */
  transactionTimeout: 86_400_000,
  /** How long a holder that leaves waits for its last commit. */
  lastCommit: 5000,
  /** How often a reader asks an empty queue for the copy, with a pause that grows by this much, and how many it takes. */
  copyReads: 6,
  copyReadPause: 10,
  mostCopies: 16,
} as const;

/** `@CronConsumer`. Times are in milliseconds. */
export const SCHEDULES = {
  /** Once the oldest unsent tick is later than this, `missed` applies. It is above the default heartbeat timeout. */
  downtime: 60_000,
  /** Timers do not follow a clock that is set, or a machine that sleeps. */
  longestSleep: 3_600_000,
  /** The most in one transaction. */
  ticksTogether: 100,
  ticksRemembered: 1000,
} as const;

/** Reaching the keys behind those that wait. Times are in milliseconds. */
export const LOOK_AHEAD = {
  checkEvery: 250,
  /** The share of the prefetch from which it counts as full. */
  nearlyFull: 0.9,
  /** A prefetch is multiplied by at least `growth`, where there is room. A step below `leastGrowth` is not worth taking. */
  growth: 4,
  leastGrowth: 1.25,
  /** What a held message takes beside its body, and how many bodies its average follows. */
  overheadBytes: 1024,
  sizeSamples: 100,
  /** The shares of `consumerBytes` for look-ahead: one that each partition is sure of its part of, and one for whichever needs it. */
  ownShare: 0.25,
  commonShare: 0.6,
  shrinkAfter: 60_000,
  keysNamed: 5,
} as const;

/** Reading streams. Times are in milliseconds. */
export const STREAMS = {
  /** The unfinished messages that a reader holds. So many can wait behind a key before other keys do. */
  held: 2000,
  /** The prefetch until the size of the bodies is known, and at most. */
  firstPrefetch: 8,
  prefetch: 2000,
  /** The share of `consumerBytes` that may be on its way from the broker. */
  feedShare: 0.125,
  /** Twice this is still below any ack timeout that RabbitMQ supports. */
  longestUnacked: 20_000,
  /** How soon a finished message is in the stored position, and how long a reader that stops waits for that. */
  saveWithin: 100,
  lastSave: 5000,
  /** How far a reader may go past what it has stored. */
  shortestStride: 64,
  longestStride: 8192,
  /** How long a probe waits for a stream that is known to have messages, and the most round trips that follow. */
  probePatience: 2000,
  probeRounds: 20,
  /** The pause between probes of a stream that does not deliver the message that was read last. */
  silence: 3000,
  gapShownFor: 86_400_000,
} as const;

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
  sweepEvery: 10_000,
  longestSweep: 3_600_000,
} as const;

/** How often an instance that has work compares its partitions with its share, how often while no message arrives, and its longest pause between handovers. */
export const BALANCING = { checkInterval: 250, idleCheckInterval: 10_000, longestPause: 600_000 } as const;

/** For messages that no method of this instance takes. Times are in milliseconds. */
export const UNCLAIMED = {
  timeout: 300_000,
  /** An event is offered again at once this often for each instance, within those bounds, before its waits and after them. */
  quickOffers: { each: 3, least: 12, most: 150 },
  /** An event's wait is this multiple of its waits so far, and a request's pause is that share of its time so far. */
  eventBackoff: 2,
  backoff: 0.25,
  leastWait: 50,
  /** How long a request is offered to other instances, and the longest pause between two offers. */
  requestWait: 5000,
  longestPause: 50,
  /** How long a count of the queue's consumers is believed. */
  countAge: 5000,
  /** The pause after a handover that did not help. It doubles from the first value up to the second. */
  firstHandoverPause: 1000,
  handoverInterval: 30_000,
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
  leastMargin: 8,
  /** Only slow confirms or slow middleware make the margin longer than this. */
  usualMargin: 1000,
  longestRoundTrip: 60_000,
  /**
   * The pause after a start could not be counted, and how long a confirm may take before the health check reports it.
   */
  afterProblem: 1000,
  notableWait: 10_000,
  /** The share of the window within which a refused instance asks again. */
  poll: 0.03,
  longestPoll: 60_000,
  /** The fewest steps in which a window's permits are taken. */
  rounds: 10,
  /** By how much a step grows again in each window, after permits have lapsed. */
  regrowth: 1.25,
  persistentFrom: 10_000,
} as const;

/** The outbox and the inbox. Times are in milliseconds. */
export const OUTBOX = {
  schema: 'warren',
  inboxRetention: 7 * 86_400_000,
  /** pg's own default, for a library that hides its pool. */
  poolSize: 10,
  /** Rows that one statement reads, moves or forgets. */
  batch: 1000,
  /** Rows and bytes between their read and their deletion. Bounds memory, and the duplicates that a crash causes. */
  window: 3000,
  windowBytes: 32 * MiB,
  /** How long the relay of a dead process keeps the others waiting. */
  lease: 5000,
  renewal: 250,
  /** How long a relay with no work keeps the lease. */
  linger: 100,
  /** The pauses between polls: right after a write, under load, while another instance has the lease, and when idle. */
  quietPause: 2,
  busyPause: 20,
  standbyPause: 50,
  poll: 1000,
  /** How long a refusal may be put down to a queue that is choosing a leader, or to a broker that has just restarted. */
  refusalGrace: 2500,
  restartGrace: 15_000,
  longestRest: 1000,
  stuckRetry: 600_000,
  /** How long each step of closing waits for the database or the broker. */
  lastLook: 2000,
  /** Bytes of an inbox id, well within what an index takes. */
  longestId: 1024,
  /** How long a migration waits for a table's lock before it lets the writers go on, and how long it keeps trying. */
  migrationLockWait: 2000,
  migrationPatience: 60_000,
  /** Deleted rows after which the relay vacuums its table. */
  vacuumAfter: 50_000,
} as const;

export const SURVEY = {
  /** How long a survey waits for a lost connection, or for the database. */
  patience: 5000,
  /** How soon it asks again about a queue of the application that was missing. */
  askAgainAfter: 30_000,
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
  longWork: 500,
  /** Error messages may contain ids, and then there are as many errors as dead letters. */
  mostGroups: 1000,
} as const;

export const DASHBOARD = {
  /** How long all open pages are given the same counts. */
  shareFor: 1500,
  progressEvery: 250,
  /** Fastify's own default. */
  largestRequest: 1024 * 1024,
  pageSize: 50,
  mostGroups: 200,
  keysNamed: 5,
  idsLogged: 50,
  /** A connection keeps this many indexes of dead letters, with this many letters in all, for this long. */
  mostIndexes: 3,
  mostLetters: 100_000,
  keepIndexFor: 600_000,
  /** A queue of up to this many letters is cheap to scan, so opening it does that if its index is older than this. */
  smallQueue: 1000,
  rescanSmallAfter: 5000,
} as const;
