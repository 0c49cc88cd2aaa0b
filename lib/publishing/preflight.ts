import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import type { Connector } from '../connection/connector.js';
import { EMPTY_BODY } from '../message/codecs.js';
import type { WireMessage } from '../message/message.js';
import { isPluginType } from '../topology/plan/plan-exchange.js';
import type { Reconciler } from '../topology/reconcile/reconciler.js';
import { SENDING } from '../util/tuning/publishing.js';
import { ignore, sleep } from '../util/waiting.js';
import { largestBodyIn } from './refusals.js';

/** `unknown` when the connection was lost, or had no channel to spare. */
type Outcome = 'taken' | 'unknown' | Error;

interface Trial {
  message: WireMessage;
  resolve(outcome: Outcome): void;
}

/** The destinations and body size that the broker has accepted on this connection. */
class Known {
  readonly destinations = new Set<string>();
  bodySize: number = SENDING.trustedBodySize;
  /** Set once `bodySize` is known to be the limit. */
  tooLarge?: Error;
}

/** The recent-history exchange keeps what it routes, committed or not. */
const TRIAL_HEADERS = { 'x-recent-history-no-store': true };

const destinationKey = ({ exchange, properties: { userId } }: WireMessage): string =>
  userId === undefined ? exchange : `${exchange}\n${userId}`;

/**
 * The broker closes a channel for one bad publish, and every message and call on it is then in doubt. So each new
 * exchange, user id and size is first tried on a spare channel, with a blank message in a transaction that is rolled back.
 */
export class Preflight {
  private known = new Known();
  private trials: Trial[] = [];
  private isRunning = false;

  constructor(
    private readonly connector: Connector,
    private readonly topology: Pick<Reconciler, 'exchange' | 'repair'>,
  ) {
    connector.events.on('disconnect', () => this.forget());
  }

  /**
   * Returns the broker's refusal, or `undefined` if it will accept the message. If it returns a promise that resolves
   * to `undefined`, call it again.
   */
  check(message: WireMessage): Error | undefined | Promise<Error | undefined> {
    const { bodySize, tooLarge, destinations } = this.known;
    if (message.content.length > bodySize) return tooLarge ?? this.trySize(message);
    return destinations.has(destinationKey(message)) ? undefined : this.tryDestination(message);
  }

  /** Clears the cached results, because something has changed on the broker. */
  forget(): void {
    this.known = new Known();
  }

  /** Sizes double, so that few trials are needed. The refusal states the limit. */
  private async trySize(message: WireMessage): Promise<Error | undefined> {
    const { known } = this;
    const size = 2 ** Math.ceil(Math.log2(message.content.length));
    const outcome = await this.try(
      this.isForPlugin(message) ? { ...message, exchange: '' } : message,
      Buffer.alloc(size),
    );
    if (outcome === 'unknown') return undefined;
    // The broker checks the size first, so any other refusal clears it too.
    const limit = outcome === 'taken' ? undefined : largestBodyIn(outcome);
    known.bodySize = limit ?? Math.max(size, known.bodySize);
    if (outcome !== 'taken' && limit !== undefined) known.tooLarge = outcome;
    return undefined;
  }

  private async tryDestination(message: WireMessage): Promise<Error | undefined> {
    const { destinations } = this.known;
    let outcome = this.isForPlugin(message) ? 'taken' : await this.try(message, EMPTY_BODY);
    if (hasReplyCode(outcome, ReplyCode.notFound) && this.topology.exchange(message.exchange)) {
      await this.topology.repair();
      outcome = await this.try(message, EMPTY_BODY);
    }
    if (outcome === 'unknown') return undefined;
    if (outcome !== 'taken') return outcome;
    if (destinations.size >= SENDING.destinationCacheSize) destinations.clear();
    destinations.add(destinationKey(message));
    return undefined;
  }

  /** RabbitMQ routes before the commit, and a plugin may act on that: a last-value exchange would keep the trial. */
  private isForPlugin({ exchange }: WireMessage): boolean {
    return isPluginType(this.topology.exchange(exchange)?.type ?? 'topic');
  }

  private try({ exchange, routingKey, properties: { userId } }: WireMessage, content: Buffer): Promise<Outcome> {
    return new Promise((resolve) => {
      // RabbitMQ 3 delivers a direct reply at once, in a transaction too, and the default exchange refuses no key.
      const key = exchange === '' ? '' : routingKey;
      const message = { exchange, routingKey: key, content, properties: { userId, headers: TRIAL_HEADERS } };
      this.trials.push({ message, resolve });
      if (!this.isRunning) void this.run();
    });
  }

  private async run(): Promise<void> {
    this.isRunning = true;
    while (this.trials.length > 0) await this.decide(this.trials.splice(0));
    this.isRunning = false;
  }

  /** Tries all at once, and halves a batch that is refused until each culprit stands alone. */
  private async decide(batch: Trial[]): Promise<void> {
    const outcome = await this.rollBack(batch);
    if (batch.length === 1 || typeof outcome === 'string') return batch.forEach((trial) => trial.resolve(outcome));
    await this.decide(batch.slice(0, batch.length >> 1));
    await this.decide(batch.slice(batch.length >> 1));
  }

  private async rollBack(batch: Trial[]): Promise<Outcome> {
    const { pair } = this.connector;
    let refusal: Error | undefined;
    const channel = await pair?.publishing.openChannel({ closed: (error) => (refusal = error) }).catch(ignore);
    try {
      if (!channel) throw new Error('There is no channel.');
      await channel.enableTransactions();
      for (const { message } of batch) channel.publish(message, false);
      await channel.rollback();
      return 'taken';
    } catch {
      if (!refusal) await sleep(SENDING.trialPause);
      return refusal ?? 'unknown';
    } finally {
      await channel?.close();
    }
  }
}
