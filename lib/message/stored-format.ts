// Names and headers that outlive a process. Users' brokers hold them, so a change here needs a new version.
import { randomUUID } from 'node:crypto';

const HEADER_PREFIX = 'warren-';

export const Header = {
  attempt: 'warren-attempt',
  exchange: 'warren-exchange',
  routingKey: 'warren-routing-key',
  cc: 'warren-cc',
  bcc: 'warren-bcc',
  expiration: 'warren-expiration',
  userId: 'warren-user-id',
  partitionKey: 'warren-partition-key',
  partitionDigit: (base: number) => `warren-partition-${base}`,
  priority: 'warren-priority',
  offset: 'warren-offset',
  scan: 'warren-scan',
  scanIdentity: 'warren-scan-identity',
  unclaimedSince: 'warren-unclaimed-since',
  unclaimedFor: 'warren-unclaimed-for',
  unclaimedOffers: 'warren-unclaimed-offers',
  journalName: 'warren-journal-name',
  journalUntil: 'warren-journal-until',
  journalMarker: 'warren-journal-marker',
  lockPrefetch: 'warren-lock-prefetch',
  tickResent: 'warren-tick-resent',
  rateMark: 'warren-rate-mark',
  publishNumber: 'warren-publish-number',
  streamHeaders: 'warren-stream-headers',
  droppedHeaders: 'warren-dropped-headers',

  deadReason: 'warren-dead-reason',
  deadQueue: 'warren-dead-queue',
  deadExchange: 'warren-dead-exchange',
  deadRoutingKey: 'warren-dead-routing-key',
  deadAttempts: 'warren-dead-attempts',
  deadTime: 'warren-dead-time',
  deadOrder: 'warren-dead-order',
  deadErrorName: 'warren-dead-error-name',
  deadErrorMessage: 'warren-dead-error-message',
  deadErrorStack: 'warren-dead-error-stack',
  deadErrorDetails: 'warren-dead-error-details',
  deadErrorCause: 'warren-dead-error-cause',
  deadBefore: 'warren-dead-before',
  deadCount: 'warren-dead-count',

  delayDue: 'warren-delay-due',
  delayTo: 'warren-delay-to',
  delayKey: 'warren-delay-key',
  delayPriority: 'warren-delay-priority',
  delayCc: 'warren-delay-cc',
  delayTtl: 'warren-delay-ttl',
  delayBcc: 'warren-delay-bcc',
  delayOptional: 'warren-delay-optional',
  delayPasses: 'warren-delay-passes',
  delaySince: (setback: string) => `warren-delay-${setback}-since`,

  rpcCall: 'warren-rpc-call',
  rpcStream: 'warren-rpc-stream',
  rpcItem: 'warren-rpc-item',
  rpcEnd: 'warren-rpc-end',
  rpcError: 'warren-rpc-error',
  rpcTaken: 'warren-rpc-taken',
} as const;

/** The argument that says where a stream's consumer begins, and the header that numbers each delivery. */
export const STREAM_OFFSET = 'x-stream-offset';

export const isOwnHeader = (name: string): boolean => name.startsWith(HEADER_PREFIX);
export const isDeadHeader = (name: string): boolean => name.startsWith('warren-dead-');
export const isDelayHeader = (name: string): boolean => name.startsWith('warren-delay-');
/** The library's headers that describe the message itself. Every copy keeps them. */
export const isLastingHeader = (name: string): boolean => name.startsWith('warren-partition-');

/**
 * The headers that the broker adds. On a copy, they would mislead the broker's cycle detection and the library's
 * counts.
 */
export const isBrokerHeader = (name: string): boolean =>
  /^x-(death|(first|last)-death-.*|delivery-count|acquired-count|stream-offset)$/.test(name);

export const isDeliveryCount = (name: string): boolean => name === 'x-delivery-count' || name === 'x-acquired-count';

const DEAD_LETTER_SUFFIX = '.dlq';
export const deadLetterQueueOf = (queue: string): string => queue + DEAD_LETTER_SUFFIX;
export const isDeadLetterQueue = (queue: string): boolean => queue.endsWith(DEAD_LETTER_SUFFIX);

const BROWSE_LOCK_SUFFIX = '.v2.browse-lock';
/** An exclusive queue that exists while a process browses `queue`. It has no namespace, so all applications share it. */
export const browseLockOf = (queue: string): string =>
  // A name holds 255 bytes. Two long names that share a lock only wait for each other.
  Buffer.from(queue).toString('utf8', 0, 250 - BROWSE_LOCK_SUFFIX.length) + BROWSE_LOCK_SUFFIX;
export const isBrowseLock = (queue: string): boolean => queue.endsWith(BROWSE_LOCK_SUFFIX);

/** The queues and exchanges behind the one name of a partitioned queue. */
export const partitionNames = (queue: string) => ({
  exchange: `${queue}.v1.partitions`,
  unhashed: `${queue}.v1.unhashed`,
  instances: `${queue}.v1.instances`,
  partition: (index: number, count: number) => `${queue}.v1.part.${index}-of-${count}`,
});

/** The queue name that users know. For a partition, that is the name of the partitioned queue. */
export const logicalQueueOf = (queue: string): string => queue.replace(/\.v1\.(part\.\d+-of-\d+|instances)$/, '');

// What follows the namespace in the names of generated queues. Policies use these too, so RabbitMQ must read them alike.
const DELAY_QUEUES = String.raw`v[12]\.(delay\.\d+ms$|due($|\.))`;
const COUNTER_QUEUES = String.raw`v2\.crashes$|v2\.(waits|lock|state|state-copy)\.|v1\.rate\.\d+\.|v2\.rate\.\d+-per-[\d.]+ms\.`;
/** A pattern for every queue that the applications of a namespace share. */
export const SHARED_QUEUES = `(parked$|${DELAY_QUEUES}|${COUNTER_QUEUES})`;

const inAnyNamespace = (pattern: string): ((queue: string) => boolean) => {
  const expression = new RegExp(String.raw`\.(${pattern})`);
  return (queue) => expression.test(queue);
};

/** In any namespace and format: another service's delays may end in our queues. */
export const isDelayQueue = inAnyNamespace(DELAY_QUEUES);
export const isDueQueue = (queue: string): boolean => queue.endsWith('.v2.due');
/** The queues in which the library keeps its own counts, waits and locks. They hold none of a user's messages. */
export const isCounterQueue = inAnyNamespace(COUNTER_QUEUES);
/** Recorded as the original queue of a parked message that never reached a queue. */
export const isWayStation = (queue: string): boolean => isDelayQueue(queue) || queue.endsWith('.v1.outbox');

/** The shared queues and exchanges of one namespace. */
export class GeneratedNames {
  readonly parked: string;
  /** No queue has this name. A message that the outbox parks is recorded as having left it. */
  readonly outbox: string;
  readonly dueQueue: string;
  /** Counts the crashes of messages. */
  readonly crashes: string;
  private readonly prefix: string;

  constructor(readonly namespace: string) {
    this.parked = `${namespace}.parked`;
    this.prefix = `${namespace}.v1`;
    this.outbox = `${this.prefix}.outbox`;
    this.crashes = `${namespace}.v2.crashes`;
    this.dueQueue = `${namespace}.v2.due`;
  }

  delayQueue(milliseconds: number): string {
    return `${this.namespace}.v2.delay.${milliseconds}ms`;
  }

  /** Each rule counts in a queue of its own, so that what an earlier rule has counted cannot hold up a later one. */
  rateQueue(queue: string, max: number, per: number): string {
    return `${this.namespace}.v2.rate.${max}-per-${per}ms.${queue}`;
  }

  /** Keeps the attempts and due times of a queue's retries in place, and the starts of its keys. */
  waits(queue: string): string {
    return `${this.namespace}.v2.waits.${queue}`;
  }

  /** Decides which instance consumes a partition, or a queue with a single active consumer. */
  lock(source: string): string {
    return `${this.namespace}.v2.lock.${source}`;
  }

  /** Decides which instance reads for a stream's group or runs a schedule, and keeps its position. */
  state(name: string): string {
    return `${this.namespace}.v2.state.${name}`;
  }

  /** Holds a copy of that position, so that it can be read without taking the lock. */
  stateCopy(name: string): string {
    return `${this.namespace}.v2.state-copy.${name}`;
  }

  newInstanceQueue(): string {
    return `${this.prefix}.instance.${randomUUID()}`;
  }

  isInstanceQueue(queue: string): boolean {
    return queue.startsWith(`${this.prefix}.instance.`);
  }
}
