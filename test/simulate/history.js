// What happened in one scenario, for the checks to judge and for a person to read.
import { keyConcurrency, orderingKey, QUEUE } from './scenario.js';
import { time } from './virtual-time.js';

/** RabbitMQ's own delivery limit of 20 would have ended it long before. */
const MOST_CRASHES = 30;

export function formatTime(milliseconds) {
  const days = Math.floor(milliseconds / 86_400_000);
  return `${days > 0 ? `${days}d ` : ''}${new Date(milliseconds).toISOString().slice(11, 23)}`;
}

export const idsOf = (messages) => messages.map(({ id }) => id).join(', ');

/** One run of the handler, for one message or a batch. */
class Call {
  startedAt = time.now;
  /** When it returned, or when a fault took its messages away from it. */
  endedAt = Infinity;
  /** When a long job returns. It runs on even if its message is taken away. */
  busyUntil;
  /** By message: `handled`, `failed`, `unavailable`, `deferred`, `refused` or `crashed`. */
  outcomes = [];
  /** `kill`, `crash`, `disconnect` or `shutdown`. */
  interruptedBy;
  /** Whether nothing else was running in its instance when it was interrupted. */
  wasAlone = false;

  constructor(fields) {
    Object.assign(this, fields);
  }

  outcomeOf(message) {
    return this.outcomes[this.messages.indexOf(message)];
  }

  attemptOf(message) {
    return this.attempts[this.messages.indexOf(message)];
  }
}

export const countOf = (message, ...outcomes) =>
  message.calls.filter((call) => outcomes.includes(call.outcomeOf(message))).length;

export class History {
  /** By id, in the order of publishing. */
  messages = new Map();
  calls = [];
  logLines = [];
  /** `{ event, from, to }` for each event. */
  spells = [];
  /** `{ instance, at }` for each time that an instance died or lost its connections. */
  cuts = [];
  /** The faults after which a message may be delivered twice. */
  interruptions = 0;
  /** `{ check, text }` for what ended the scenario early. */
  abortedBy;
  #running = new Set();
  #unfinished = new Set();
  #world;
  #print;
  #onAbort;

  aborted = new Promise((resolve) => (this.#onAbort = resolve));

  logger = { log() {}, warn: (line) => this.#log('warn', line), error: (line) => this.#log('error', line) };

  constructor(world, print) {
    this.#world = world;
    this.#print = print;
  }

  note(text) {
    time.noteActivity();
    this.#trace(text);
  }

  abort(check, text) {
    this.abortedBy ??= { check, text };
    this.#onAbort();
  }

  /** What instances do while they are cleared away is no part of the scenario. */
  stopTracing() {
    this.#print = undefined;
  }

  addMessage(fields) {
    const number = this.messages.size + 1;
    const message = { id: `m${number}`, number, ...fields, publishedAt: time.now, calls: [], deadLetter: undefined };
    this.messages.set(message.id, message);
    this.#unfinished.add(message);
    return message;
  }

  begin({ instance, messages, outage, attempts }) {
    const overtaken = this.#unfinishedBefore(messages);
    const call = new Call({ number: this.calls.length, instance, messages, outage, attempts, overtaken });
    call.wasPaused = instance.pauses > 0;
    this.calls.push(call);
    this.#running.add(call);
    for (const message of messages) message.calls.push(call);
    this.note(
      `${instance.name} starts ${messages.map(({ id, key }) => `${id} (${key})`).join(', ')}, attempt ${attempts[0]}`,
    );
    return call;
  }

  end(call, outcomes) {
    call.outcomes = outcomes;
    call.endedAt = Math.min(call.endedAt, time.now);
    if (!outcomes.includes('crashed')) this.#running.delete(call);
    this.note(
      `${call.instance.name} ends ${call.messages.map(({ id }, index) => `${id}: ${outcomes[index] ?? 'unfinished'}`).join(', ')}`,
    );
    // While the broker takes no publishes, no client can record a crash or dead-letter a message.
    const counted =
      this.#world.brokerTrouble.current > 0 ? [] : call.messages.filter((each) => call.outcomeOf(each) === 'crashed');
    for (const message of counted) message.crashes = (message.crashes ?? 0) + 1;
    const culprit = counted.find(({ crashes }) => crashes >= MOST_CRASHES);
    if (culprit) this.abort('crash-loop', `${culprit.id} has crashed ${MOST_CRASHES} processes.`);
  }

  /** A shutdown has given up waiting for this call. */
  abandon(call) {
    if (!this.#running.has(call)) return;
    this.interruptions++;
    call.interruptedBy ??= 'shutdown';
    call.endedAt = Math.min(call.endedAt, time.now);
  }

  interrupt(instance, cause) {
    this.interruptions++;
    this.cuts.push({ instance, at: time.now });
    const calls = this.runningIn(instance);
    for (const call of calls) {
      call.interruptedBy ??= cause;
      call.wasAlone = calls.length === 1 && call.messages.length === 1;
      call.endedAt = Math.min(call.endedAt, time.now);
      this.#running.delete(call);
    }
  }

  spellsOf(...kinds) {
    return this.spells.filter(({ event }) => kinds.includes(event.do));
  }

  runningIn(instance) {
    return [...this.#running].filter((call) => call.instance === instance);
  }

  get isRunning() {
    return this.#running.size > 0;
  }

  /** The messages that are neither handled nor dead-lettered. */
  unfinished() {
    this.readDeadLetters();
    for (const message of this.#unfinished) if (countOf(message, 'handled') > 0) this.#unfinished.delete(message);
    return [...this.#unfinished];
  }

  readDeadLetters() {
    const { broker } = this.#world;
    for (const queue of broker.queues().filter((name) => name === `${QUEUE}.dlq` || name === 'warren.parked')) {
      for (const { properties, deadLetter } of broker.messages(queue)) {
        const message = this.messages.get(properties.messageId);
        if (message.deadLetter) continue;
        message.deadLetter = [deadLetter?.reason, deadLetter?.error?.message].filter(Boolean).join(': ') || queue;
        this.#unfinished.delete(message);
        this.#trace(`${message.id} is found in ${queue} (${message.deadLetter})`);
      }
    }
  }

  /** The earlier messages of these messages' keys that are still to be handled, and do not come first in this batch. */
  #unfinishedBefore(messages) {
    const keyOf = (message) => orderingKey(this.#world.scenario, message);
    if (keyOf(messages[0]) === undefined || keyConcurrency(this.#world.scenario, messages[0].key) > 1) return [];
    const isOvertaken = (earlier) =>
      messages.some(
        (message, index) =>
          earlier.number < message.number &&
          keyOf(earlier) === keyOf(message) &&
          !messages.slice(0, index).includes(earlier),
      ) && countOf(earlier, 'handled') === 0;
    // Reading the dead letters takes long, and is seldom needed.
    return [...this.#unfinished].some(isOvertaken) ? this.unfinished().filter(isOvertaken) : [];
  }

  #log(level, line) {
    this.logLines.push(String(line));
    this.#trace(`    ${level}: ${line}`);
  }

  #trace(text) {
    this.#print?.(`${formatTime(time.now)}  ${text}`);
  }
}
