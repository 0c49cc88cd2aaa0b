import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import type { BrokerChannel } from '../broker/port.js';
import type { ConnectionPair } from '../connection/connection-pair.js';
import type { Connector } from '../connection/connector.js';
import { destinationOf, notSent } from '../message/compose.js';
import { formatDuration } from '../util/duration.js';
import { ConnectionError, messageOf, printable, PublishError, returnedError } from '../util/errors.js';
import { SENDING } from '../util/tuning/publishing.js';
import type { WireMessage } from '../message/message.js';
import { ignore, settlesWithin } from '../util/waiting.js';
import type { Reconciler } from '../topology/reconcile/reconciler.js';
import { allSaved, type Saving } from '../topology/reconcile/young-queues.js';
import { isHeldByPlugin } from './delayed-exchange.js';
import { framed } from './frame-room.js';
import type { SendTerms } from './publisher.js';
import { boundedQueuesOf, refuseOverflow, reportOverflow } from './queue-room.js';
import { largestBodyIn, refusalOf, causedChannelError } from './refusals.js';

export interface Staged {
  message: WireMessage;
  terms: SendTerms;
}

function unroutable(first: WireMessage, returned: WireMessage[], total: number, advice?: string): Error {
  const places = [...new Set(returned.map(destinationOf))].slice(0, 10).join('; ');
  return returnedError(
    first,
    advice,
    `The transaction committed, but no queue took ${returned.length} of its ${total} messages: ${places}. The others were delivered.`,
  );
}

/** Lets only so many tasks run at once. */
class Turns {
  private readonly waiting = new Set<() => void>();

  constructor(private free: number) {}

  async take(work: () => Promise<void>): Promise<void> {
    if (this.free > 0) this.free--;
    else await new Promise<void>((resolve) => this.waiting.add(resolve));
    await work().finally(() => {
      const [next] = this.waiting;
      if (next && this.waiting.delete(next)) next();
      else this.free++;
    });
  }
}

/** Commits AMQP transactions, each on a channel of its own. None is ever sent twice. */
export class Committer {
  private readonly turns = new Turns(SENDING.maxTransactions);
  /** Those to a queue with a length limit go one at a time, so that each sees the room that the last one left. */
  private readonly boundedTurns = new Turns(1);

  constructor(
    private readonly connector: Connector,
    private readonly topology: Reconciler,
  ) {}

  async commit(staged: readonly Staged[], timeout: number): Promise<void> {
    const { connector, topology } = this;
    const deadline = connector.clock.now() + timeout;
    const messages = staged.map(({ message }) => message);
    const bounded = boundedQueuesOf(topology, messages);
    const returned: WireMessage[] = [];
    let refusal: Error | undefined;
    let isCommitting = false;
    let isLate = false;
    let saving: Saving | undefined;
    const awaited = (): Promise<void> | undefined => {
      for (const { message, terms } of staged) {
        const pending = terms.prerequisite?.() ?? topology.pendingDeclarationFor(message);
        if (pending) return pending;
      }
      return undefined;
    };

    const failure = (reason: string, cause?: unknown): PublishError =>
      isCommitting
        ? new PublishError(`The transaction may or may not have committed: ${reason}`, 'unknown', { cause })
        : new PublishError(`The transaction was not committed: ${reason}`, 'not-sent', { cause });

    const transact = async (channel: BrokerChannel): Promise<void> => {
      await refuseOverflow(channel, bounded);
      await channel.enableTransactions();
      await connector.channels.shield(() => publishAndCommit(channel));
      if (isCommitting) await reportOverflow(channel, bounded);
    };

    const publishAndCommit = async (channel: BrokerChannel): Promise<void> => {
      if (!channel.isOpen) throw new Error('The channel closed');
      if (isLate || awaited()?.catch(ignore)) return;
      const routeError = staged
        .map(({ message, terms }) => topology.routeError(terms.standsFor ?? message))
        .find(Boolean);
      if (routeError) throw routeError;
      for (const { message, terms } of staged) {
        try {
          channel.publish(framed(message, connector.pair?.publishing.frameSize), terms.mandatory);
        } catch (error) {
          // Closing the channel rolls back those before it.
          throw notSent(message.routingKey, error);
        }
      }
      isCommitting = true;
      await channel.commit().catch((error: unknown) => {
        const cause = refusal ?? error;
        if (hasReplyCode(cause, ReplyCode.notFound)) throw cause;
        if (!refusal || refusal.message.includes('partial tx')) throw failure(`${printable(messageOf(cause))}.`, cause);
        const channelError = refusal;
        const tooLarge =
          largestBodyIn(refusal) && messages.find((message) => causedChannelError(message, channelError));
        if (tooLarge) throw refusalOf(tooLarge, refusal);
        throw new PublishError(`RabbitMQ refused the transaction: ${printable(refusal.message)}.`, 'refused', {
          cause,
        });
      });
      const { youngQueues } = topology;
      // With a return the call rejects, but it still says that the other messages were delivered.
      if (returned.length < messages.length) saving = allSaved(messages.map((each) => youngQueues.savingFor(each)));
      for (const message of returned) youngQueues.returned(message);
    };

    const events = {
      returned: (message: WireMessage) => returned.push(message),
      closed: (error?: Error) => (refusal = error),
    };
    const attempt = async (): Promise<void> => {
      const wait = Math.max(0, deadline - connector.clock.now());
      if (isLate) return;
      await connector
        .withChannel('commit the transaction', transact, { side: 'publishing', events, wait })
        .catch((error: unknown) => {
          // Nothing was committed, so the next connection may try.
          const mayTryAgain =
            error instanceof ConnectionError && !isCommitting && !connector.isClosed && !connector.pair;
          if (!mayTryAgain || connector.clock.now() >= deadline) throw error;
        });
    };
    const committed = (async () => {
      const turns = bounded.length > 0 ? this.boundedTurns : this.turns;
      while (!isLate && !isCommitting) {
        // What must be declared first needs a connection, and takes a channel of its own.
        const wait = Math.max(0, deadline - connector.clock.now());
        const declared = async (pair: ConnectionPair): Promise<void> => {
          for (let pending; pair.isOpen && !isLate && (pending = awaited());) await pending;
        };
        await connector.withConnection('commit the transaction', declared, wait);
        await turns.take(attempt);
      }
    })();
    if (!(await settlesWithin(timeout, committed, connector.clock))) {
      isLate = true;
      throw failure(`it timed out after ${formatDuration(timeout)}.${connector.blockedReason}`);
    }
    await committed.catch((error: unknown) => {
      throw error instanceof ConnectionError ? failure(error.message, error) : error;
    });
    if (saving && !((await settlesWithin(SENDING.queueSaveGrace, saving, connector.clock)) && (await saving))) {
      throw failure(
        `RabbitMQ stopped answering before it was sure to have saved a new queue.${connector.blockedReason}`,
      );
    }
    const lost: WireMessage[] = [];
    for (const message of returned) if (!(await isHeldByPlugin(topology, message))) lost.push(message);
    if (lost[0]) throw unroutable(lost[0], lost, staged.length, this.connector.broker.unroutableAdvice?.event);
  }
}
