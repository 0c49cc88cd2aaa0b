import type { Connector } from '../connection/connector.js';
import type { Clock, Timer } from '../util/clock.js';
import { DEFAULTS } from '../util/defaults.js';
import type { Limits } from '../util/limits.js';
import { formatDuration } from '../util/duration.js';
import { messageOf, PublishError, TopologyError, UnroutableError } from '../util/errors.js';
import { SENDING } from '../util/tuning/publishing.js';
import { EMPTY_BODY } from '../message/codecs.js';
import { encodedSize } from '../message/headers.js';
import type { WireMessage } from '../message/message.js';
import { Condition, onAbort, settlesWithin } from '../util/waiting.js';
import type { Reconciler } from '../topology/reconcile/reconciler.js';
import { ConfirmChannel, type Publish, type PublishTerms } from './confirm-channel.js';
import { asksPluginToDelay, isHeldByPlugin } from './delayed-exchange.js';
import type { Preflight } from './preflight.js';
import { gaveUp, refusalOf } from './refusals.js';

/** A publish with no timeout is the library's own copy of a delivery: prefetch bounds those, not the buffer. */
export interface SendTerms extends PublishTerms {
  timeout?: number;
  signal?: AbortSignal;
}

/** Counts the publishes that have not settled, and how many of the users' have failed in a row. */
class Backlog {
  messages = 0;
  bytes = 0;
  failures = 0;
  lastFailure?: { reason: string; at: number };
  readonly state = new Condition();

  constructor(private readonly clock: Clock) {}

  failed(error: unknown): void {
    this.failures++;
    this.lastFailure = { reason: messageOf(error), at: this.clock.now() };
  }

  add(count: 1 | -1, size: number): void {
    this.messages += count;
    this.bytes += count * size;
    if (this.messages === 0) this.state.changed();
  }
}

const isRefusal = (error: unknown): boolean =>
  error instanceof TopologyError || (error instanceof PublishError && error.outcome === 'refused');

class PendingPublish implements Publish {
  readonly line: string;
  isSettled = false;
  wasSent = false;
  wasReturned = false;
  returnKey?: string | number;
  timer?: Timer;
  stopListening?: () => void;

  constructor(
    readonly message: WireMessage,
    readonly terms: SendTerms,
    private readonly size: number,
    private readonly channel: ConfirmChannel,
    private readonly backlog: Backlog,
    private readonly resolve: () => void,
    private readonly reject: (error: unknown) => void,
  ) {
    // Those with a prerequisite may wait long, and have no place in the order of the others.
    this.line = terms.prerequisite ? `${message.exchange}\n` : message.exchange;
    backlog.add(1, size);
  }

  fail(error: unknown): void {
    this.settle(error);
  }

  settle(error?: unknown): void {
    if (this.isSettled) return;
    this.isSettled = true;
    this.timer?.cancel();
    this.stopListening?.();
    if (this.channel.unsaved.size > 0) this.channel.unsaved.delete(this);
    this.backlog.add(-1, this.size);
    if (this.terms.timeout !== undefined) {
      if (error === undefined) this.backlog.failures = 0;
      else if (isRefusal(error)) this.backlog.failed(error);
    }
    if (error === undefined) return this.resolve();
    this.channel.sendChannel.remove(this);
    this.reject(error);
  }
}

/** Confirmed publishing: every call settles, by its deadline, with what is known of its message. */
export class Publisher {
  private readonly channel: ConfirmChannel;
  private readonly backlog: Backlog;
  private isClosed = false;

  constructor(
    private readonly connector: Connector,
    private readonly preflight: Preflight,
    private readonly topology: Reconciler,
    private readonly limits: Limits,
  ) {
    this.backlog = new Backlog(connector.clock);
    this.channel = new ConfirmChannel(connector, preflight, topology);
    connector.track(() => {
      const { messages } = this.backlog;
      return messages === 0
        ? []
        : [
            {
              description: `${messages} unconfirmed publishes.${connector.blockedReason}`,
              kind: connector.activityKind,
            },
          ];
    });
  }

  /** Set while the broker takes none of the latest publishes. It lapses, or an instance taken out of service would stay out. */
  get problem(): string | undefined {
    const { failures, lastFailure } = this.backlog;
    if (!lastFailure || failures < SENDING.failuresUntilDown) return undefined;
    if (this.connector.clock.now() - lastFailure.at > SENDING.failuresTtl) return undefined;
    return `The last ${failures} publishes failed. ${lastFailure.reason}`;
  }

  send(message: WireMessage, terms: SendTerms): Promise<void> {
    const confirmed = this.enqueue(message, terms);
    if (!asksPluginToDelay(message)) return confirmed;
    return confirmed.catch(async (error: unknown) => {
      if (!(error instanceof UnroutableError && (await isHeldByPlugin(this.topology, message)))) throw error;
    });
  }

  /** As `Preflight.check`, for a message that is to go on a channel of its own. */
  check(message: WireMessage): ReturnType<Preflight['check']> {
    return this.preflight.check(message);
  }

  /** A prerequisite that sends nothing, and rejects as a publish to this exchange would. */
  checkAddress({ exchange, routingKey }: Pick<WireMessage, 'exchange' | 'routingKey'>): Promise<void> | undefined {
    const blank = { exchange, routingKey, content: EMPTY_BODY, properties: {} };
    const verdict = this.preflight.check(blank);
    if (!verdict) return undefined;
    return Promise.resolve(verdict).then((refusal) => {
      if (refusal) throw refusalOf(blank, refusal);
    });
  }

  /** Closes the channel. Unconfirmed publishes that are still wanted are sent again on the next one. */
  replaceChannel(): void {
    this.channel.sendChannel.closeChannel();
  }

  /**
   * Fails the waiting publishes that are no longer wanted. Otherwise they would block their exchange until their wait
   * ended.
   */
  dropUnwanted(): void {
    for (const publish of this.channel.sendChannel.waiting())
      if (publish.terms.isWanted?.() === false) this.giveUp(publish, 'it is no longer needed.');
  }

  private enqueue(message: WireMessage, terms: SendTerms): Promise<void> {
    return new Promise((resolve, reject) => {
      const { timeout, signal } = terms;
      const { headers } = message.properties;
      const size = message.content.length + (headers ? encodedSize(headers) : 0);
      const reason = this.rejectionReason(size, terms);
      if (reason) return reject(gaveUp(message, false, reason, signal?.reason));

      const { channel } = this;
      const publish = new PendingPublish(message, terms, size, channel, this.backlog, resolve, reject);
      if (timeout !== undefined) {
        publish.timer = this.connector.clock.setTimer(timeout, () => this.reachDeadline(publish, timeout));
      }
      if (signal)
        publish.stopListening = onAbort(signal, () => this.giveUp(publish, 'the call was aborted.', signal.reason));
      channel.sendChannel.add(publish);
    });
  }

  async close(timeout: number): Promise<void> {
    await this.connector.flush(this.backlog.state, () => this.backlog.messages === 0, timeout);
    this.isClosed = true;
    for (const publish of this.channel.pending())
      this.giveUp(publish, `the application closed.${this.connector.blockedReason}`);
    if (this.connector.status === 'connected')
      await settlesWithin(DEFAULTS.closeGrace, this.channel.sendChannel.close());
  }

  private rejectionReason(size: number, { timeout, signal }: SendTerms): string | undefined {
    if (this.isClosed) return 'the application has closed.';
    if (signal?.aborted) return 'the call was aborted.';
    if (timeout === undefined) return undefined;
    const { messages, bytes } = this.backlog;
    if (messages < this.limits.bufferedMessages && bytes + size <= this.limits.bufferedBytes) return undefined;
    return (
      `the buffer is full, with ${messages} messages and ${bytes} bytes unconfirmed.${this.connector.blockedReason} ` +
      'Await publishes, or raise limits.bufferedMessages and limits.bufferedBytes.'
    );
  }

  /** A short timeout must not fail every publish of an application's first seconds, on a broker that answers at once. */
  private reachDeadline(publish: PendingPublish, timeout: number): void {
    const { connector } = this;
    if (!connector.pair || !this.channel.unsaved.has(publish)) return this.timeOut(publish, timeout);
    publish.timer = connector.clock.setTimer(SENDING.queueSaveGrace, () => this.timeOut(publish, timeout));
  }

  private timeOut(publish: Publish, timeout: number): void {
    const { blockedReason, problem } = this.connector;
    const why = this.topology.pendingDeclarationFor(publish.message)
      ? ' RabbitMQ is slow to declare a queue that it is bound for.'
      : blockedReason;
    const error = gaveUp(
      publish.message,
      publish.wasSent,
      `it timed out after ${formatDuration(timeout)}.${why}`,
      problem,
    );
    // An outage shows in health by itself, and must not linger there.
    if (this.connector.status === 'connected') this.backlog.failed(error);
    publish.settle(error);
  }

  private giveUp(publish: Publish, reason: string, cause?: unknown): void {
    publish.settle(gaveUp(publish.message, publish.wasSent, reason, cause));
  }
}
