import type { WireMessage } from '../message/message.js';
import type { GeneratedNames } from '../message/stored-format.js';
import { generatedQueue, SAFE_DEAD_LETTERING, type PlannedQueue } from '../topology/plan/topology.js';
import type { Reconciler } from '../topology/reconcile/reconciler.js';
import { refuse } from '../util/checks.js';
import { TopologyError } from '../util/errors.js';
import { ThrottledLog, type Log } from '../util/logger.js';
import { realNow } from '../util/real-time.js';
import { DELAYS } from '../util/tuning/delays.js';

/** A wait in milliseconds with one non-zero digit, which has a queue of its own. */
export type Rung = number;

/** No wait: the due queue itself. */
export const DUE: Rung = 0;
export const SECOND: Rung = 1000;
const SHORTEST: Rung = 100;
/** A little over three years. */
const LONGEST_DELAY = 10 ** 11 - 1;
/**
 * Each queue's TTL is this much shorter than its name says, to leave time for the relay. It is part of the stored
 * format.
 */
const HEAD_START = 50;

export const ALL_RUNGS: Rung[] = [2, 3, 4, 5, 6, 7, 8, 9, 10].flatMap((place) =>
  [1, 2, 3, 4, 5, 6, 7, 8, 9].map((digit) => digit * 10 ** place),
);

export function checkDelay(delay: number): number {
  return delay <= LONGEST_DELAY ? delay : refuse('A delay must be at most 1157 days.');
}

/** The longest wait that ends within `left` milliseconds. Less than `shortest` is for a relay to hold. */
export function rungFor(left: number, shortest = SECOND): Rung {
  const most = Math.min(left + HEAD_START, LONGEST_DELAY);
  if (most < shortest) return DUE;
  let place = SHORTEST;
  while (place * 10 <= most) place *= 10;
  return most - (most % place);
}

/** The waits that make up a delay, longest first. */
export function rungsOf(delay: number): Rung[] {
  const rung = rungFor(checkDelay(delay));
  return rung === DUE ? [] : [rung, ...rungsOf(delay - rung)];
}

/** Every argument that decides where a message goes is stated, since a policy fills in those that are not. */
export function queueOf(names: GeneratedNames, rung: Rung): PlannedQueue {
  return generatedQueue(nameOf(names, rung), {
    ...(rung !== DUE && { 'x-message-ttl': rung - HEAD_START }),
    'x-dead-letter-exchange': '',
    'x-dead-letter-routing-key': rung === DUE ? names.parked : names.dueQueue,
    ...SAFE_DEAD_LETTERING,
  });
}

/** The queues that these delays need: their delay queues, the due queue and the parking queue. */
export function queuesFor(names: GeneratedNames, rungs: Iterable<Rung>): PlannedQueue[] {
  return [generatedQueue(names.parked), ...Array.from(new Set([DUE, ...rungs]), (rung) => queueOf(names, rung))];
}

const nameOf = (names: GeneratedNames, rung: Rung): string => (rung === DUE ? names.dueQueue : names.delayQueue(rung));

/**
 * The queues that delays wait in, made on first use. Each has one TTL, so no message waits behind a longer one. All end
 * in the due queue, where a relay reads the time and picks the next.
 */
export class Ladder {
  /** When each rung was found to be missing, for an application that may not make it. */
  private readonly missing = new Map<Rung, number>();
  private readonly warnings: ThrottledLog;

  constructor(
    private readonly topology: Reconciler,
    logger: Log,
  ) {
    this.warnings = new ThrottledLog(logger);
  }

  nameOf(rung: Rung): string {
    return nameOf(this.topology.names, rung);
  }

  /**
   * The message repeats its queue's TTL. RabbitMQ 3.10 gives a new queue that TTL a moment after a second declarer may
   * publish, and a message that came sooner would stay at the head for ever.
   */
  address(waiting: WireMessage, rung: Rung): void {
    waiting.routingKey = this.nameOf(rung);
    waiting.properties.expiration = rung === DUE ? undefined : String(rung - HEAD_START);
  }

  /** As `rungFor`, but shorter waits stand in for one that is missing. With `isCrowded`, tenths of a second wait too. */
  choose(left: number, isCrowded = false): Rung {
    const rung = rungFor(left, isCrowded ? SHORTEST : SECOND);
    const missedAt = this.missing.get(rung);
    if (missedAt === undefined || realNow() - missedAt > DELAYS.maxAccessBackoff) return rung;
    if (rung < SECOND) return DUE;
    return ALL_RUNGS.findLast((each) => each > SECOND && each < rung && this.topology.has(this.nameOf(each))) ?? SECOND;
  }

  /** Declares the rung's queue. Returns `undefined` if it already exists. */
  require(rung: Rung): Promise<void> | undefined {
    return this.topology.use(this.nameOf(rung), () => ({ queues: queuesFor(this.topology.names, [rung]) }));
  }

  /** As `require`, but resolves if another rung can stand in. Choose again afterwards. */
  prepare(rung: Rung): Promise<void> | undefined {
    return this.require(rung)?.catch((error: unknown) => {
      if (!(error instanceof TopologyError) || rung === DUE || rung === SECOND) throw error;
      this.missing.set(rung, realNow());
      if (rung > SECOND) this.warnings.report(`${error.message} Until then, delays wait in shorter steps.`);
    });
  }
}
