import { createHash } from 'node:crypto';
import type { ForwardingServices } from '../../forwarding/forwarder.js';
import type { ConsumerChannel } from '../../receiving/consumer-channel.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';
import { CRASHES } from '../../util/defaults.js';
import { ignore } from '../../util/waiting.js';
import { Isolation } from './isolation.js';
import { Journal } from './journal.js';

/** What the journal holds for one channel, and must forget when that channel ends without a crash. */
interface Session {
  /** How many consumers of this queue in a row have left their entry behind. */
  uncleanEnds: number;
  written: Promise<void>;
  /** The messages that are being watched, each with the score that it had before. */
  scores: Map<string, number>;
  queue: string;
}

const queueEntry = ({ source }: ReceivedMessage): string => `queue ${source}`;

const STEPS = ['decoding', 'handling'] as const;
type Step = (typeof STEPS)[number];

function messageEntry(step: Step, { source, routingKey, attempt, delivery }: ReceivedMessage): string {
  const identity = JSON.stringify([source, routingKey, attempt, delivery.properties.messageId]);
  return `${step} ${createHash('sha256').update(identity).update(delivery.content).digest('base64url')}`;
}

export const mustRunAlone = ({ crashScore = 0 }: ReceivedMessage): boolean => crashScore >= CRASHES.score;
export const keepsCrashing = ({ crashScore = 0 }: ReceivedMessage): boolean =>
  crashScore >= CRASHES.score * CRASHES.limit;

export function isSuspect(message: ReceivedMessage): boolean {
  const { redelivered, properties } = message.delivery;
  // A call that crashes its server ends at its deadline, and should not have to wait for the journal.
  if (!redelivered || (properties.replyTo && properties.expiration !== undefined)) return false;
  const { 'x-delivery-count': deliveries, 'x-acquired-count': acquisitions } = message.wireHeaders;
  // A classic queue tells only that it has delivered a message before, and not how often.
  return (deliveries ?? acquisitions) === undefined || message.deliveryCount >= CRASHES.suspectFrom;
}

/**
 * Finds the message that crashes its process. The broker's delivery count cannot, since deploys and waits raise it too.
 * Each step is taken only when the one before has ended in a crash, so a message that is merely requeued costs little:
 *
 * 1. A consumer that holds suspects, which have come back more than once, notes its queue in the journal.
 * 2. If it finds such a note left behind, it notes each suspect while that one runs.
 * 3. A suspect whose note was left behind runs alone, and is dead-lettered if that keeps happening.
 *
 * A lost connection counts as a fraction of a crash, because a handler that holds the event loop can cause one.
 */
export class CrashGuard {
  readonly isolation: Isolation;
  private readonly journal: Journal;
  private readonly sessions = new Map<ConsumerChannel, Session>();

  constructor(private readonly services: ForwardingServices) {
    this.isolation = new Isolation(services.connector.clock);
    this.journal = new Journal(services);
  }

  /** Sets the suspect's `crashScore`, if it needs watching. */
  async inspect(message: ReceivedMessage): Promise<void> {
    const counts = await this.journal.read();
    const { channel, outcome } = message;
    if (outcome !== undefined || !channel.isOpen) return;
    const found = counts.get(queueEntry(message)) ?? 0;
    let session = this.sessions.get(channel);
    // Anything but this session's own count was written by another consumer.
    if (!session || (found !== session.uncleanEnds + 1 && found !== session.uncleanEnds)) {
      const queue = queueEntry(message);
      const scores = session?.scores ?? new Map<string, number>();
      session = { uncleanEnds: found, written: this.journal.write(queue, found + 1), scores, queue };
      this.sessions.set(channel, session);
    }
    if (session.uncleanEnds > 0)
      message.crashScore = Math.max(...STEPS.map((step) => counts.get(messageEntry(step, message)) ?? 0));
    await session.written;
  }

  /** Runs `decode`. It is watched like a handler only if watching the handlers has not stopped the crashes. */
  async watchDecoding(message: ReceivedMessage, decode: () => Promise<void> | undefined): Promise<void> {
    const { isolation } = this;
    if ((this.sessions.get(message.channel)?.uncleanEnds ?? 0) < CRASHES.watchDecodingFrom) return decode();
    await isolation.untilUnwanted();
    isolation.started();
    const leave = await this.enter('decoding', [message]);
    await decode();
    await this.unwatch('decoding', message);
    leave();
    isolation.ended();
  }

  /** Resolves when the messages may run. Call the result when they have, and have been settled. */
  async watch(messages: readonly ReceivedMessage[]): Promise<() => void> {
    const leave = await this.enter('handling', messages);
    // A process can also die between the end of a handler and its ack.
    const clear = async (message: ReceivedMessage): Promise<void> => {
      await message.channel.confirmSettlements();
      await this.unwatch('handling', message);
    };
    return () => void Promise.all(messages.map(clear)).catch(ignore).then(leave);
  }

  /** The message is being dead-lettered, and starts afresh if it is replayed. */
  forget(message: ReceivedMessage): void {
    for (const step of STEPS) void this.unwatch(step, message);
  }

  /** The process has outlived this channel's messages. */
  async endSession(channel: ConsumerChannel, isLost: boolean): Promise<void> {
    const session = this.sessions.get(channel);
    if (!session) return;
    this.sessions.delete(channel);
    const { journal } = this;
    const writes = Array.from(session.scores, ([name, score]) => journal.write(name, isLost ? score + 1 : 0));
    await Promise.all([...writes, journal.write(session.queue, isLost ? 1 : 0)]);
  }

  /** Writes the score that will be right if the process dies now. */
  private async enter(step: Step, messages: readonly ReceivedMessage[]): Promise<() => void> {
    const leave = messages.some(mustRunAlone) ? await this.isolation.enter() : ignore;
    const note = async (message: ReceivedMessage): Promise<void> => {
      const { channel, crashScore = 0 } = message;
      const name = messageEntry(step, message);
      if (this.sessions.get(channel)?.scores.set(name, crashScore))
        await this.journal.write(name, crashScore + CRASHES.score);
    };
    await Promise.all(messages.map(note));
    return leave;
  }

  private async unwatch(step: Step, message: ReceivedMessage): Promise<void> {
    const session = this.sessions.get(message.channel);
    const name = messageEntry(step, message);
    session?.scores.delete(name);
    if (session) await this.journal.write(name, 0);
  }
}
