// Joins the journals of every process that has run, and judges them. It knows nothing of the library.
import { journalReader } from '../faults/process/journal.js';
import { TickLedger } from './ticks.js';
import { DOOMED_KINDS, isLimited, TENANT_LIMITS, TENANT_RETRIES, timeoutOf } from './workload.js';

/** How long after its deadline a call may settle, in a process that had to wait for a core. */
const SETTLING_SLACK = 5000;
/** How long after the broker a process may notice that its connection is lost. */
const TIME_TO_NOTICE = 10_000;
/** The journal's time is taken a moment after the method was entered, and the process may lose its core in between. */
const ENTRY_SLACK = 50;
const EXAMPLES = 10;

export class Ledger {
  #readers = new Map();
  #messages = new Map();
  #endedAt = new Map();
  #calls = 0;
  #disconnectedAt = new Map();
  #ticks = new TickLedger();
  warnings = [];
  disconnects = {};

  follow(name, path) {
    this.#readers.set(name, journalReader(path));
  }

  /** A killed process owes no answer for the calls that were still within their deadline. */
  killed(name, at, signal) {
    if (signal === 'SIGKILL') this.#ticks.add(name, 'killed', { at });
    this.#endedAt.set(name, at);
  }

  parked(id, reason) {
    this.#message(id).parked.push(reason);
  }

  /** Their destination was away for longer than the library promises to try. */
  mayBeParked(ids) {
    for (const id of ids) this.#message(id).mayBeParked = true;
  }

  /** No fault met them, so nothing explains a second run. */
  mustRunOnce(ids) {
    for (const id of ids) this.#message(id).mustRunOnce = true;
  }

  /** They belong to another key than the `awaited` ones, so they must start before the last of those has ended. */
  mustPass(ids, awaited) {
    for (const id of ids) this.#message(id).mustPass = awaited.at(-1);
  }

  /** Its failures so far were long enough ago for the broker to have them. */
  mustKeepAttempt(id, since) {
    this.#message(id).keepsAttemptSince = since;
  }

  hasFailed(id, attempt) {
    return firstTime(this.#message(id).threw, attempt) < Infinity;
  }

  isAnyMissing(ids) {
    return ids.some((id) => isMissing(this.#message(id)));
  }

  catchUp() {
    for (const [name, read] of this.#readers) for (const entry of read()) this.add(name, entry);
  }

  add(name, { event, ...entry }) {
    if (event === 'warning') this.warnings.push(`${name}: ${entry.message}`);
    if (event === 'disconnect') this.disconnects[name] = (this.disconnects[name] ?? 0) + 1;
    if (event === 'disconnect') this.#disconnectedAt.set(name, [...(this.#disconnectedAt.get(name) ?? []), entry.at]);
    this.#ticks.add(name, event, entry);
    if (entry.id === undefined) return;
    const message = this.#message(entry.id);
    if (event === 'called') message.call = { ...entry, by: name, turn: this.#calls++ };
    else if (event === 'settled') message.settled = entry;
    else message[event].push({ ...entry, by: name });
  }

  get confirmed() {
    return this.#where(isConfirmed).length;
  }

  /** Calls of living processes that have not settled, and confirmed messages that have not come to an end. */
  get outstanding() {
    return this.#where((message) => isMissing(message) || (!message.settled && !this.#endedAt.has(message.call?.by)))
      .length;
  }

  /** Each broken promise, with its count and the history of a few messages. Empty when all were kept. */
  violations(now = Date.now()) {
    const overtakers = this.#overtakers();
    const limited = this.#runsOfLimitedKeys();
    const [tooMany, tooFast] = [new Set(limited.flatMap(pastConcurrency)), new Set(limited.flatMap(pastRateLimit))];
    const checks = {
      lost: isMissing,
      'parked although healthy': ({ call, parked, mayBeParked }) =>
        parked.length > 0 && !mayBeParked && !DOOMED_KINDS.includes(call?.kind),
      'run twice with no fault': ({ started, mustRunOnce }) => mustRunOnce && started.length > 1,
      'started before an earlier one of its key had ended': (message) => overtakers.has(message),
      'held up by another key': (message) => this.#wasHeldUp(message),
      'started past the concurrency of its key': (message) => tooMany.has(message),
      'started past the rate limit of its key': (message) => tooFast.has(message),
      'retried in place with an attempt that it had used': lostAnAttempt,
      'arrived although reported as not sent': (message) => outcomeOf(message) === 'not-sent' && hasArrived(message),
      'arrived although never published': (message) => !message.call,
      'delayed too little': (message) => delayLateness(message).some((late) => late < 0),
      'retried too soon': (message) => retryLateness(message).some((late) => late < 0),
      'not settled by its deadline': ({ call, settled }) =>
        call && (settled?.at ?? this.#endedAt.get(call.by) ?? now) > call.at + timeoutOf(call) + SETTLING_SLACK,
      'answered with the wrong reply': (message) => outcomeOf(message) === 'wrong reply',
    };
    return Object.entries(checks)
      .map(([what, isBroken]) => ({ what, broken: this.#where(isBroken) }))
      .filter(({ broken }) => broken.length > 0)
      .map(({ what, broken }) => ({ what, count: broken.length, examples: broken.slice(0, EXAMPLES) }))
      .concat(this.#ticks.violations(now));
  }

  figures() {
    const calls = this.#where(({ call }) => call);
    const publishes = calls.filter(({ call }) => call.kind !== 'rpc');
    const requests = calls.filter(({ call }) => call.kind === 'rpc');
    const outcome = (message) => outcomeOf(message) ?? 'caller killed';
    const parked = publishes.filter((message) => message.parked.length > 0);
    return {
      publishes: tally(publishes.map(outcome)),
      confirmedByKind: tally(publishes.filter(isConfirmed).map(({ call }) => call.kind)),
      requests: tally(requests.map(outcome)),
      lost: publishes.filter(isMissing).length,
      handled: publishes.filter(({ handled }) => handled.length > 0).length,
      parked: tally(parked.map(({ call, parked }) => (DOOMED_KINDS.includes(call.kind) ? 'as planned' : parked[0]))),
      duplicates: publishes.reduce(
        (sum, { handled, parked }) => sum + Math.max(0, handled.length + parked.length - 1),
        0,
      ),
      ticks: this.#ticks.count,
      delayLatenessMs: spread(publishes.flatMap(delayLateness)),
      retryLatenessMs: spread(publishes.flatMap(retryLateness)),
    };
  }

  /** A key has one publisher, whose journal is in order. A publish that was not confirmed may arrive at any time. */
  #overtakers() {
    const overtakers = new Set();
    const lastOf = new Map();
    const keyed = this.#where(({ call }) => call?.partitionKey !== undefined && !isLimited(call.partitionKey)).sort(
      (a, b) => a.call.turn - b.call.turn,
    );
    for (const message of keyed) {
      const earlier = lastOf.get(message.call.partitionKey);
      if (earlier?.handled.length > 0 && earliest(message.started) < earliest(earlier.handled)) overtakers.add(message);
      if (isConfirmed(message)) lastOf.set(message.call.partitionKey, message);
    }
    return overtakers;
  }

  #wasHeldUp({ started, mustPass }) {
    return mustPass && started.length > 0 && earliest(started) >= earliest(this.#message(mustPass).handled);
  }

  /** For each limited key, its runs in the order of their starts. */
  #runsOfLimitedKeys() {
    const runsByKey = new Map();
    for (const message of this.#where(({ call }) => isLimited(call?.partitionKey))) {
      const { partitionKey } = message.call;
      if (!runsByKey.has(partitionKey)) runsByKey.set(partitionKey, []);
      for (const { at, by } of message.started) {
        const end = earliest(message.handled.filter((entry) => entry.by === by && entry.at >= at));
        // A handler runs on when its connection is lost, but its key has passed to another owner by then.
        const isCutOff = this.#disconnectedAt.get(by)?.some((cutAt) => cutAt >= at && cutAt - TIME_TO_NOTICE < end);
        runsByKey.get(partitionKey).push({ message, at, end: isCutOff || end === Infinity ? at : end });
      }
    }
    return [...runsByKey.values()].map((runs) => runs.sort((a, b) => a.at - b.at));
  }

  #message(id) {
    if (!this.#messages.has(id)) this.#messages.set(id, { id, started: [], threw: [], handled: [], parked: [] });
    return this.#messages.get(id);
  }

  #where(holds) {
    return [...this.#messages.values()].filter(holds);
  }
}

const outcomeOf = ({ settled }) => settled?.outcome;
const isConfirmed = (message) => outcomeOf(message) === 'confirmed';
const hasArrived = ({ started, parked }) => started.length + parked.length > 0;
const isMissing = (message) => isConfirmed(message) && message.handled.length + message.parked.length === 0;
const earliest = (entries) => Math.min(...entries.map(({ at }) => at));
const firstTime = (entries, attempt) => earliest(entries.filter((entry) => entry.attempt === attempt));

/** A copy that comes after the message was handled may begin again. */
function lostAnAttempt({ started, threw, handled, keepsAttemptSince: since = Infinity }) {
  const retries = started.filter(({ at }) => at > since && at < earliest(handled));
  return retries.some(({ attempt }) => firstTime(threw, attempt) < since);
}

function pastConcurrency(runs) {
  const runningAt = (time, index) => runs.slice(0, index).filter(({ end }) => end > time).length;
  return runs
    .filter(({ at }, index) => runningAt(at, index) >= TENANT_LIMITS.concurrency)
    .map(({ message }) => message);
}

function pastRateLimit(runs) {
  const { max, per } = TENANT_LIMITS.rateLimit;
  return runs.filter(({ at }, index) => at - runs[index - max]?.at < per - ENTRY_SLACK).map(({ message }) => message);
}

/** From the moment that it was due to its first handling; empty if it had no delay or never arrived. */
function delayLateness({ call, started }) {
  return call?.delay && started.length > 0 ? [earliest(started) - call.at - call.delay] : [];
}

/** A retry with no failure before it is infinitely early. */
function retryLateness({ started, threw }) {
  return TENANT_RETRIES.flatMap((delay, index) => {
    const retried = firstTime(started, index + 2);
    return retried === Infinity ? [] : [retried - firstTime(threw, index + 1) - delay];
  });
}

export function tally(names) {
  const counts = {};
  for (const name of names) counts[name] = (counts[name] ?? 0) + 1;
  return counts;
}

export function spread(values) {
  const sorted = values.toSorted((a, b) => a - b);
  const at = (share) => sorted[Math.ceil(share * sorted.length) - 1];
  return { count: sorted.length, min: sorted[0], median: at(0.5), p99: at(0.99), max: at(1) };
}
