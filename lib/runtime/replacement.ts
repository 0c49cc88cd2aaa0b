import type { BindingDefinition, BrokerChannel, QueueStatus } from '../broker/port.js';
import { forwarded, Forwarder, partitioner } from '../forwarding/forwarder.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { preservedDeathHeaders, queueAddress } from '../forwarding/republisher.js';
import type { WireMessage } from '../message/message.js';
import { deadLetterQueueOf, Header } from '../message/stored-format.js';
import { intoPartitions, partitionsOf } from '../topology/plan/partitions.js';
import { generatedQueue } from '../topology/plan/topology.js';
import { isMissing } from '../topology/reconcile/declarer.js';
import { systemClock, type Timer } from '../util/clock.js';
import { DEFAULTS } from '../util/defaults.js';
import { messageOf, printable, quote, TopologyError } from '../util/errors.js';
import { ThrottledLog } from '../util/logger.js';
import { Mutex } from '../util/mutex.js';
import { realNow } from '../util/real-time.js';
import { settlesWithin } from '../util/waiting.js';
import type { Handover } from './handover.js';
import type { Services } from './services.js';

export interface ReplacementSettings {
  queue: string;
  old: string;
  deadLetterQueue(): string;
  /** Present where the old queue's messages must be handled before any of the new one's. */
  handover?: Handover;
  /** False leaves the messages to an application that can keep their order. */
  movesMessages: boolean;
}

/**
 * Takes over from another queue: unbinds it, and moves what it holds or still gets. Every step can be repeated, by
 * any instance at any time. An old instance binds again whenever it reconnects, so any sign of one repeats the unbinding.
 * The old queue is never deleted, as retries may be on their way to it.
 */
export class Replacement {
  /** No handler depends on it, so it stops first at shutdown. */
  readonly drainRank = 0;
  /** Why the last round failed. */
  problem?: Error;
  private readonly forwarders = new Map<string, Forwarder>();
  private readonly warnings: ThrottledLog;
  private readonly stopListening: () => void;
  private readonly rounds = new Mutex();
  /** Whether there has been a sign, since the last unbinding, that the old queue may be bound. */
  private mayBeBound = true;
  private unbindUntil = 0;
  private next?: { timer: Timer; at: number };
  private lookedForDeadLetters = -Infinity;
  private isStopped = false;

  constructor(
    private readonly services: Services,
    readonly settings: ReplacementSettings,
  ) {
    this.warnings = new ThrottledLog(services.logger);
    this.stopListening = services.connector.events.on('connect', () => {
      this.mayBeBound = true;
      void this.run();
    });
  }

  /** Resolves after one round, unless the old queue's node is down and holds that up. Further ones follow by themselves. */
  async start(): Promise<void> {
    await settlesWithin(DEFAULTS.startupDeclareWait, this.run());
  }

  private run(): Promise<void> {
    return this.rounds.run(async () => {
      const { pair } = this.services.connector;
      if (!pair || this.isStopped) return;
      try {
        this.runWithin(await this.round());
        this.problem = undefined;
      } catch (cause) {
        this.mayBeBound = true;
        this.runWithin(DEFAULTS.topologyRetry);
        if (!pair.isOpen) return;
        const { queue, old } = this.settings;
        const reason = printable(messageOf(cause));
        this.problem = new TopologyError(`${quote(queue)} has yet to replace ${quote(old)}. ${reason}`, { cause });
        this.warnings.report(this.problem.message);
      }
    });
  }

  async drain(timeout: number): Promise<string[]> {
    this.isStopped = true;
    this.next?.timer.cancel();
    this.stopListening();
    for (const forwarder of this.forwarders.values()) void forwarder.close();
    return (await this.settings.handover?.drain(timeout)) ?? [];
  }

  async close(): Promise<void> {
    await Promise.all([
      this.settings.handover?.close(),
      ...Array.from(this.forwarders.values(), (each) => each.close()),
    ]);
  }

  private runWithin(wait: number): void {
    const at = realNow() + wait;
    if (this.isStopped || (this.next && this.next.at <= at)) return;
    this.next?.timer.cancel();
    const timer = systemClock.setTimer(wait, () => {
      this.next = undefined;
      void this.run();
    });
    this.next = { timer, at };
  }

  /** Resolves to how long the next round may wait. */
  private async round(): Promise<number> {
    const { services } = this;
    const { topology } = services;
    const { queue, old, handover } = this.settings;
    const status = await this.statusOf(old);
    const exists = status !== undefined;
    if (exists) await topology.refuseStream(old, 'replace it');
    const count = exists ? await topology.findPartitions(old) : undefined;
    const sources = count ? partitionsOf(old, count) : exists ? [old] : [];
    if (!exists) this.mayBeBound = true;
    else if (topology.mode === 'declare') await this.unbindIfNeeded(status, count !== undefined);
    if (count) await this.forward(old, () => partitioner(services, old, count, true));
    await this.forwardDeadLetters();

    if (handover && !(await handover.advance(old, sources))) return DEFAULTS.handoverPoll;
    for (const source of this.settings.movesMessages ? sources : []) {
      const copyOf = (message: ReceivedMessage): WireMessage => {
        // It came through an exchange, so an old instance may have bound the queue again.
        if (message.delivery.exchange !== '') {
          this.mayBeBound = true;
          this.runWithin(DEFAULTS.declareWait);
        }
        return forwarded(services.republisher, message, queue);
      };
      await this.forward(source, () => this.newForwarder(source, copyOf));
    }
    return exists ? DEFAULTS.topologyRetry : DEFAULTS.topologyRefresh;
  }

  /**
   * Each bind and unbind is a write to the broker's metadata, so they end some time after the last sign of use. They
   * cannot end at once: an old instance that is the single active consumer hides every message from the forwarder.
   */
  private async unbindIfNeeded({ messages }: QueueStatus, isOldPartitioned: boolean): Promise<void> {
    const { connector } = this.services;
    const { old, handover } = this.settings;
    const now = connector.clock.now();
    if (this.mayBeBound || messages > 0 || handover?.isPending) this.unbindUntil = now + DEFAULTS.unbindPeriod;
    this.mayBeBound = false;
    if (now <= this.unbindUntil)
      await connector.withChannel(`unbind ${quote(old)}`, (channel) => this.rebind(channel, isOldPartitioned));
  }

  /** Resolves to `undefined` if the queue does not exist. */
  private statusOf(queue: string): Promise<QueueStatus | undefined> {
    return this.services.connector.withChannel(`look for ${quote(queue)}`, (channel) =>
      channel.checkQueue(queue).catch((error: unknown) => {
        if (isMissing(error)) return undefined;
        throw error;
      }),
    );
  }

  /** AMQP cannot list bindings, so the old queue loses those that the new one has. */
  private async rebind(channel: BrokerChannel, isOldPartitioned: boolean): Promise<void> {
    const { topology } = this.services;
    const { queue, old } = this.settings;
    const made = (binding: BindingDefinition, isPartitioned: boolean): BindingDefinition =>
      isPartitioned ? intoPartitions(binding) : binding;
    for (const binding of topology.bindingsTo(queue)) {
      const own = made(binding, topology.queue(queue)?.partitions !== undefined);
      await channel.bind(own);
      await channel.unbind(made({ ...binding, destination: old }, isOldPartitioned));
      // During a rollback, the old queue may be replacing this one at the same time.
      await channel.bind(own);
    }
  }

  private async forwardDeadLetters(): Promise<void> {
    const { topology, republisher } = this.services;
    const { queue, old } = this.settings;
    const [source, target] = [deadLetterQueueOf(old), this.settings.deadLetterQueue()];
    // One that is in the plan is still in use here.
    if (topology.queue(source) || realNow() - this.lookedForDeadLetters < DEFAULTS.topologyRefresh) return;
    if (await this.statusOf(source)) {
      if (!topology.queue(target)) await topology.ensure({ queues: [generatedQueue(target)] });
      const copyOf = (letter: ReceivedMessage): WireMessage =>
        republisher.copy(letter, queueAddress(target), {
          ...preservedDeathHeaders(letter),
          ...(letter.death?.queue === old && { [Header.deadQueue]: queue }),
        });
      await this.forward(source, () => this.newForwarder(source, copyOf));
    }
    this.lookedForDeadLetters = realNow();
  }

  private newForwarder(queue: string, copyOf: (message: ReceivedMessage) => WireMessage): Forwarder {
    const { services } = this;
    return new Forwarder(services, {
      queue,
      send: (message, terms) => services.publisher.send(copyOf(message), terms),
      isOptional: true,
    });
  }

  private async forward(source: string, create: () => Forwarder): Promise<void> {
    if (this.isStopped) return;
    const forwarder = this.forwarders.get(source) ?? create();
    this.forwarders.set(source, forwarder);
    await forwarder.start();
    if (!forwarder.subscription.isWanted && !this.isStopped)
      this.warnings.report(`RabbitMQ does not let this user read ${quote(source)}, so its messages stay in it.`);
  }
}
