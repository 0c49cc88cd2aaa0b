import { createHash } from 'node:crypto';
import type { ForwardingServices } from '../../forwarding/forwarder.js';
import { describeMessage } from '../../message/describe.js';
import { Header } from '../../message/stored-format.js';
import type { MessageChannel, ReceivedMessage } from '../../receiving/received-message.js';
import type { Timer } from '../../util/clock.js';
import { CONSUMING, CRASHES } from '../../util/tuning/consuming.js';
import { ignore } from '../../util/waiting.js';
import { precautionFor } from './crash-score.js';
import { Isolation } from './isolation.js';
import { ScoreBoard, type Score, type Scores } from './score-board.js';

/** What the journal holds for one channel, and must forget when that channel ends without a crash. */
interface Session {
  queueEntry: string;
  /** How many consumers of this queue in a row have died. */
  deaths: number;
  written: Promise<unknown>;
  /** The read of the journal that `deaths` was last checked against. */
  lastRead?: Scores;
  /** The messages that are being watched, each with its score so far. */
  scores: Map<string, number>;
  /**
   * The suspect messages that have not yet run to completion. While there is one, the cause of the crashes is still
   * unknown.
   */
  untried: Set<string>;
}

const STEPS = ['decoding', 'handling'] as const;
type Step = (typeof STEPS)[number];

function entryOf(step: Step, { source, routingKey, wireHeaders, delivery }: ReceivedMessage): string {
  const identity = JSON.stringify([source, routingKey, wireHeaders[Header.attempt], delivery.properties.messageId]);
  return `${step} ${createHash('sha256').update(identity).update(delivery.content).digest('base64url')}`;
}

const mostPoints = (notes: [string, Score][]): number =>
  notes.reduce((most, [, { points }]) => Math.max(most, points), 0);

/**
 * Finds the message that crashes its process. The broker's delivery count cannot, since deploys and waits raise it too.
 * Each step is taken only when the one before has ended in a crash, so a message that is merely requeued costs little:
 *
 * 1. A consumer that holds suspects, which have come back more than once, notes its queue in the journal.
 * 2. If it finds such a note of a process that has died, it notes each suspect while that one runs.
 * 3. The suspects that were running at a crash start one after another, to see whose start a crash follows.
 * 4. That one runs alone, and is dead-lettered if the process still dies.
 */
export class CrashGuard {
  readonly isolation: Isolation;
  private readonly board: ScoreBoard;
  private readonly sessions = new WeakMap<MessageChannel, Session>();
  /** Ends the turn that is under way. */
  private turnTimer?: Timer;

  constructor(private readonly services: ForwardingServices) {
    this.isolation = new Isolation(services.connector.clock);
    this.board = new ScoreBoard(services);
    services.connector.events.on('status', (status) => {
      if (status !== 'closed') return;
      this.turnTimer?.cancel();
      this.isolation.close();
    });
  }

  /** Sets the suspect's `crashScore`, if it needs watching. */
  async inspect(message: ReceivedMessage): Promise<void> {
    const scores = await this.board.read();
    if (!message.isUnsettled) return;
    const session = this.updateSession(message, scores);
    if (session.deaths > 0) {
      message.crashScore = Math.max(...STEPS.map((step) => scores.get(entryOf(step, message))?.points ?? 0));
      session.untried.add(entryOf('handling', message));
    }
    await session.written;
  }

  /** Runs `decode`. It is watched like a handler only if watching the handlers has not stopped the crashes. */
  async watchDecoding(message: ReceivedMessage, decode: () => Promise<void> | undefined): Promise<void> {
    const { isolation } = this;
    if ((this.sessions.get(message.channel)?.deaths ?? 0) < CRASHES.watchDecodingFrom) return decode();
    await isolation.untilUnwanted();
    isolation.started();
    const endTurn = await this.prepare('decoding', [message], true);
    await decode();
    await this.clear('decoding', message);
    endTurn();
    isolation.ended();
  }

  /** Resolves when the messages may run. Call the result when they have run and been settled, or will not run now. */
  async watch(messages: readonly ReceivedMessage[], isRunning: boolean): Promise<(hasRun: boolean) => void> {
    const endTurn = await this.prepare('handling', messages, isRunning);
    // A process can also die between the end of a handler and its ack.
    const clear = async (message: ReceivedMessage): Promise<void> => {
      await message.channel.confirmSettlements();
      await this.clear('handling', message);
    };
    return (hasRun) => {
      const written = hasRun ? Promise.all(messages.map(clear)) : this.note('handling', messages, 0);
      void written.catch(ignore).then(endTurn);
    };
  }

  /** The message has left its queue without running, and starts afresh if it is replayed. */
  forget(message: ReceivedMessage): void {
    if (message.crashScore === undefined) return;
    for (const step of STEPS) void this.erase(step, message);
  }

  /**
   * After this call, a crash no longer counts against this channel's messages.
   *
   * A lost channel adds a little to their scores, because a handler that blocks the event loop can cause it. If the
   * consumer continues, the count of earlier crashes is kept, since the message that caused them may not have been
   * delivered yet.
   */
  async endSession(channel: MessageChannel, ending: 'lost' | 'restarted' | 'stopped'): Promise<void> {
    const session = this.sessions.get(channel);
    if (!session) return;
    this.sessions.delete(channel);
    const { board } = this;
    const isLost = ending === 'lost';
    const isExplained = ending === 'stopped' && session.untried.size === 0;
    const added = isLost ? CRASHES.weights.lostChannel : 0;
    const writes = Array.from(session.scores, ([entry, score]) => board.write(entry, score + added));
    const deaths = Math.max(Number(isLost), isExplained ? 0 : session.deaths);
    await Promise.all([...writes, board.write(session.queueEntry, deaths)]);
  }

  /**
   * Each process has its own note for a queue, since a shared one would show only whether its last writer has died. The
   * session counts as many deaths as the highest note. Its own note replaces those of consumers that have ended.
   */
  private updateSession({ channel, source }: ReceivedMessage, scores: Scores): Session {
    const { board } = this;
    let session = this.sessions.get(channel);
    if (session?.lastRead === scores) return session;
    const prefix = `queue ${JSON.stringify(source)} `;
    const notes = [...scores].filter(([entry]) => entry.startsWith(prefix));
    const deaths = mostPoints(notes);
    if (!session || deaths > session.deaths) {
      const queueEntry = prefix + board.presenceQueue;
      const ended = notes.filter(([, { isFinal }]) => isFinal);
      // A count from a running instance is passed on only by dying. Otherwise it would outlive every rolling deploy.
      const shown = mostPoints(ended);
      const written = Promise.all([
        board.write(queueEntry, shown, deaths + 1 - shown),
        ...ended.filter(([entry]) => entry !== queueEntry).map(([entry]) => board.write(entry, 0)),
      ]);
      session = { scores: new Map(), untried: new Set(), ...session, queueEntry, deaths, written };
      this.sessions.set(channel, session);
    }
    session.lastRead = scores;
    return session;
  }

  /** Waits for the messages' turn, if they need one, and notes them. Returns the function that ends that turn. */
  private async prepare(step: Step, messages: readonly ReceivedMessage[], isRunning: boolean): Promise<() => void> {
    const { connector, logger } = this.services;
    const score = messages.reduce((most, { crashScore = 0 }) => Math.max(most, crashScore), 0);
    const precaution = precautionFor(score);
    const isAlone = precaution.kind === 'alone';
    const endTurn = precaution.kind === 'noted' ? ignore : await this.isolation.takeTurn({ score, isAlone, isRunning });
    for (const message of messages) {
      this.sessions.get(message.channel)?.scores.set(entryOf(step, message), message.crashScore ?? 0);
      if (isAlone)
        logger.warn(
          `Processes keep dying while ${describeMessage(message)} runs. It now runs alone, and other event handlers wait until it ends.`,
        );
    }
    await this.note(step, messages, CRASHES.weights.crash);
    if (precaution.kind === 'noted' || connector.isClosed) return endTurn;
    // A handler that hangs must not keep its turn for ever.
    const timer = connector.clock.setTimer(isAlone ? CONSUMING.ackTimeout : precaution.headStart, () => {
      void this.note(step, messages, CRASHES.weights.laterCrash).then(endTurn);
    });
    this.turnTimer = timer;
    return () => (timer.cancel(), endTurn());
  }

  /** `weight` is added to each message's score if this process dies. */
  private async note(step: Step, messages: readonly ReceivedMessage[], weight: number): Promise<void> {
    const write = async (message: ReceivedMessage): Promise<void> => {
      const entry = entryOf(step, message);
      const score = this.sessions.get(message.channel)?.scores.get(entry);
      if (score !== undefined) await this.board.write(entry, score, weight);
    };
    await Promise.all(messages.map(write));
  }

  /** Leaves the score alone if the session has ended, since the message may then be running elsewhere. */
  private async clear(step: Step, message: ReceivedMessage): Promise<void> {
    if (this.sessions.has(message.channel)) await this.erase(step, message);
  }

  private async erase(step: Step, message: ReceivedMessage): Promise<void> {
    const session = this.sessions.get(message.channel);
    const entry = entryOf(step, message);
    session?.scores.delete(entry);
    session?.untried.delete(entry);
    await this.board.write(entry, 0);
  }
}
