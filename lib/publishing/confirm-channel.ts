import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import type { BrokerChannel } from '../broker/port.js';
import type { Connector } from '../connection/connector.js';
import { notSent } from '../message/compose.js';
import { returnedError } from '../util/errors.js';
import { SENDING } from '../util/tuning/publishing.js';
import type { WireMessage } from '../message/message.js';
import type { Reconciler } from '../topology/reconcile/reconciler.js';
import type { Preflight } from './preflight.js';
import { SendChannel, type Sendable, type Sender, type SendResult } from './send-channel.js';
import { gaveUp, causedChannelError, nackOf, refusalOf } from './refusals.js';
import { Unconfirmed, type Sent } from './unconfirmed.js';

export interface PublishTerms {
  mandatory: boolean;
  /** Asked before each send. A promise holds the message back until it settles. */
  prerequisite?: () => Promise<void> | undefined;
  /** Asked before each send. False fails the publish. */
  isWanted?: () => boolean;
  /**
   * For a delayed message, the message that is finally delivered. Its route is checked now, because a relay in another
   * application may not know of a problem.
   */
  standsFor?: WireMessage;
  /** Losing it costs no message, so it does not wait for a young queue to be saved. */
  isExpendable?: boolean;
  /** Called when the broker has confirmed it, and it waits only for a young queue to be saved. */
  onUnsaved?: () => void;
}

export interface Publish extends Sendable, Sent {
  readonly terms: PublishTerms;
  readonly isSettled: boolean;
  wasSent: boolean;
  wasReturned: boolean;
  settle(error?: unknown): void;
}

/** Sends every confirmed publish. It sends again what a lost channel left unconfirmed, or a lost connection unsaved. */
export class ConfirmChannel implements Sender<Publish> {
  readonly sendChannel: SendChannel<Publish>;
  /** Confirmed by a queue that the broker may still forget. */
  readonly unsaved = new Set<Publish>();
  private unconfirmed = new Unconfirmed<Publish>();
  /** By line, so that a queue that confirms nothing holds up only its own exchange. */
  private readonly inFlight = new Map<string, number>();
  /** How many messages go one at a time, to find the one that closes the channel. */
  private suspects = 0;

  constructor(
    private readonly connector: Connector,
    preflight: Preflight,
    private readonly topology: Pick<Reconciler, 'pendingDeclarationFor' | 'routeError' | 'youngQueues'>,
  ) {
    this.sendChannel = new SendChannel(connector, preflight, this);
    connector.events.on('connect', () => this.resendUnsaved());
  }

  get isIdle(): boolean {
    return this.unconfirmed.size === 0;
  }

  pending(): Publish[] {
    return [...this.unsaved, ...this.unconfirmed.values(), ...this.sendChannel.waiting()];
  }

  setUp(channel: BrokerChannel): Promise<void> {
    return channel.enableConfirms();
  }

  send(publish: Publish): SendResult {
    const { message, terms, line } = publish;
    const inFlight = this.inFlight.get(line) ?? 0;
    if (inFlight >= SENDING.maxUnconfirmed || (this.suspects > 0 && this.unconfirmed.size > 0)) return 'later';
    try {
      if (terms.isWanted?.() === false) throw new Error('It is no longer needed.');
      const prerequisite = terms.prerequisite?.();
      if (prerequisite) return this.awaitPrerequisite(publish, prerequisite);
      const notReady =
        this.topology.pendingDeclarationFor(message) ?? this.checkRoute(publish) ?? this.sendChannel.check(publish);
      if (notReady) return notReady;
      this.unconfirmed.send(publish, terms.mandatory, this.sendChannel);
      publish.wasSent = true;
      publish.wasReturned = false;
      this.inFlight.set(line, inFlight + 1);
    } catch (error) {
      publish.settle(notSent(message.routingKey, error));
    }
    return 'done';
  }

  confirmed(sequence: number, multiple: boolean, accepted: boolean): void {
    for (let each = multiple ? this.unconfirmed.first : sequence; each <= sequence; each++) {
      const publish = this.unconfirmed.take(each);
      if (!publish) continue;
      if (this.suspects > 0) this.suspects--;
      const { message, line, wasReturned } = publish;
      const left = this.inFlight.get(line)! - 1;
      if (left > 0) this.inFlight.set(line, left);
      else this.inFlight.delete(line);
      if (wasReturned) publish.settle(returnedError(message, this.connector.broker.unroutableAdvice?.event));
      else if (accepted) this.settleWhenSaved(publish);
      else publish.settle(nackOf(message));
    }
    this.sendChannel.flow();
  }

  returned(message: WireMessage): void {
    const publish = this.unconfirmed.ownerOf(message);
    if (!publish) return;
    publish.wasReturned = true;
    this.topology.youngQueues.returned(publish.message);
  }

  closed(error?: Error): void {
    const inFlight = this.unconfirmed.values();
    this.unconfirmed = new Unconfirmed();
    this.inFlight.clear();
    // An exchange that has gone is left to the preflight, which declares it again if it is in the plan.
    if (error && !hasReplyCode(error, ReplyCode.notFound)) {
      const culprits =
        inFlight.length === 1 ? inFlight : inFlight.filter(({ message }) => causedChannelError(message, error));
      for (const publish of culprits) publish.settle(refusalOf(publish.message, error));
      this.suspects = culprits.length === 0 ? inFlight.length : Math.max(0, this.suspects - 1);
    }
    this.sendChannel.putBack(inFlight.filter((publish) => !publish.isSettled));
  }

  /** The message is in its queues, and may be handled meanwhile. Only its publisher waits. */
  private settleWhenSaved(publish: Publish): void {
    const { message, terms } = publish;
    const saving = terms.isExpendable ? undefined : this.topology.youngQueues.savingFor(message);
    if (!saving || publish.isSettled) return publish.settle();
    this.unsaved.add(publish);
    terms.onUnsaved?.();
    void saving.then((isSaved) => {
      if (isSaved && this.unsaved.has(publish)) publish.settle();
    });
  }

  /** The broker may have restarted without their queues. They go first, as they were sent first. */
  private resendUnsaved(): void {
    this.sendChannel.putBack([...this.unsaved]);
    this.unsaved.clear();
    this.sendChannel.flow();
  }

  private checkRoute(publish: Publish): SendResult | undefined {
    const { terms, wasSent } = publish;
    const message = terms.standsFor ?? publish.message;
    const routeError = this.topology.routeError(message);
    if (!routeError) return undefined;
    publish.settle(wasSent ? gaveUp(message, true, 'one of its queues is out of reach.', routeError) : routeError);
    return 'done';
  }

  private awaitPrerequisite(publish: Publish, prerequisite: Promise<void>): Promise<void> {
    const { pair } = this.connector;
    return prerequisite.catch((error: unknown) => {
      // After a lost connection, the next one tries again.
      if (pair?.isOpen) publish.settle(error);
    });
  }
}
