import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import { Subscription } from '../consuming/subscription.js';
import { notSent } from '../core/compose.js';
import { quote, TopologyError, UnroutableError } from '../core/errors.js';
import type { WireMessage } from '../core/message.js';
import { realNow } from '../core/real-time.js';
import { Header } from '../core/stored-format.js';
import { ignore } from '../core/waiting.js';
import type { Staged } from '../publishing/commit.js';
import type { SendTerms } from '../publishing/publisher.js';
import { refusalOf } from '../publishing/refusals.js';
import type { TopologyNeed } from '../topology/plan-topology.js';
import { mergeTopologies, type Topology } from '../topology/topology.js';
import { ALL_RUNGS, Ladder, rungsOf, type Rung } from './ladder.js';
import { Relay, type RelayServices } from './relay.js';

/** A rung, or the name of a destination exchange. */
type Part = Rung | string;

const RELAY_PREFETCH = 500;
/** Nothing announces that a delay queue was deleted, so those in use are declared again this often. */
const REFRESH_AFTER = 60_000;

/** Sends messages through the ladder, makes its parts on first use, and runs a relay for each destination. */
export class Delayer {
  private readonly ladder: Ladder;
  /** When each part was last seen to exist, on this connection. */
  private readonly seen = new Map<Part, number>();
  private readonly relays = new Map<string, Subscription>();
  /** The destinations whose due queue should exist. */
  private readonly sure = new Set<string>();
  private isStopped = false;

  constructor(private readonly services: RelayServices) {
    this.ladder = new Ladder(services.topology.names);
    services.link.events.on('status', (status) => {
      if (status === 'disconnected') this.seen.clear();
    });
  }

  /** Puts delays that are known in advance into the plan: they fail at start-up if they must, and are not late the first time. */
  need(origin: string, exchange: string, delays: Iterable<number>): TopologyNeed {
    const rungs = [...delays].filter((delay) => delay > 0).flatMap(rungsOf);
    return { origin, generated: mergeTopologies(this.ladder.rungTopology(rungs), this.ladder.dueTopology(exchange)) };
  }

  /** All that any delay to these exchanges could need. */
  wholeTopology(exchanges: string[]): Topology {
    return mergeTopologies(
      this.ladder.rungTopology(ALL_RUNGS),
      ...exchanges.map((exchange) => this.ladder.dueTopology(exchange)),
    );
  }

  /** An earlier run may have left delays to any exchange that this application knows. */
  startRelays(): void {
    const { plan, names } = this.services.topology;
    const queues = new Set(plan.queues.map(({ name }) => name));
    for (const exchange of ['', ...plan.exchanges.filter((each) => !each.generated).map(({ name }) => name)]) {
      this.relay(exchange, queues.has(names.dueQueue(exchange)));
    }
  }

  send(message: WireMessage, delay: number, terms: SendTerms): Promise<void> {
    return delay === 0 ? this.services.publisher.send(message, terms) : this.sendDelayed(message, delay, terms);
  }

  private async sendDelayed(message: WireMessage, delay: number, terms: SendTerms): Promise<void> {
    const { publisher, link } = this.services;
    const staged = this.stage(message, delay, terms);
    const started = link.clock.now();
    const isLadderMissing = (error: unknown): boolean =>
      error instanceof UnroutableError ||
      (error instanceof TopologyError && error.message.includes(quote(staged.message.exchange)));
    try {
      await publisher.send(staged.message, staged.terms);
    } catch (error) {
      if (!isLadderMissing(error)) throw error;
      this.seen.clear();
      const timeout = terms.timeout && Math.max(1, Math.round(terms.timeout - (link.clock.now() - started)));
      await publisher.send(staged.message, { ...staged.terms, timeout }).catch((cause: unknown) => {
        if (!isLadderMissing(cause)) throw cause;
        throw new TopologyError(
          'The queues that delays wait in do not exist. Import "warren topology --format definitions".',
          { cause },
        );
      });
    }
  }

  /** The publish that stands for a delayed one. */
  stage(message: WireMessage, delay: number, terms: SendTerms): Staged {
    if (delay === 0) return { message, terms };
    try {
      const rungs = rungsOf(delay);
      const entering = this.ladder.enter(message, rungs);
      if (!terms.mandatory) entering.properties.headers![Header.delayOptional] = true;
      const { timeout, signal, isWanted } = terms;
      return {
        message: entering,
        terms: { mandatory: true, timeout, signal, isWanted, prerequisite: () => this.prepare(message, rungs) },
      };
    } catch (error) {
      throw notSent(message.routingKey, error);
    }
  }

  stop(): void {
    this.isStopped = true;
    for (const relay of this.relays.values()) void relay.stop();
  }

  async close(): Promise<void> {
    await Promise.all(Array.from(this.relays.values(), (relay) => relay.close()));
  }

  private prepare(message: WireMessage, rungs: Rung[]): Promise<void> | undefined {
    const parts = [message.exchange, ...rungs];
    const missing = parts.filter((part) => !this.seen.has(part));
    if (missing.length > 0) return this.ensure(message, missing);
    const now = realNow();
    const stale = parts.filter((part) => now - this.seen.get(part)! > REFRESH_AFTER);
    for (const part of stale) this.seen.set(part, now);
    if (stale.length > 0) this.ensure(message, stale).catch(ignore);
    return undefined;
  }

  private async ensure(message: WireMessage, parts: Part[]): Promise<void> {
    const { topology } = this.services;
    const { exchange } = message;
    const isNewDestination = parts.includes(exchange);
    if (isNewDestination) await this.checkDestination(message);
    const rungs = this.ladder.rungTopology(parts.filter((part) => typeof part === 'number'));
    await topology.ensure(mergeTopologies(rungs, isNewDestination ? this.ladder.dueTopology(exchange) : {}));
    for (const part of parts) this.seen.set(part, realNow());
    if (isNewDestination) this.relay(exchange, true);
  }

  /** A misspelt exchange is the publisher's to hear of now, not an operator's to find later. */
  private async checkDestination(message: WireMessage): Promise<void> {
    if (message.exchange === '') return;
    await this.services.link.withChannel('check the exchange', (channel) =>
      channel.checkExchange(message.exchange).catch((error: unknown) => {
        if (hasReplyCode(error, ReplyCode.notFound)) throw refusalOf(message, error);
        if (!hasReplyCode(error, ReplyCode.accessRefused)) throw error;
      }),
    );
  }

  /** Unless its queue `isSure` to exist, a relay that the broker turns down ends quietly. */
  private relay(exchange: string, isSure: boolean): void {
    if (this.isStopped) return;
    if (isSure) this.sure.add(exchange);
    let subscription = this.relays.get(exchange);
    if (!subscription) {
      const { topology } = this.services;
      const relay = new Relay(this.services, exchange);
      subscription = new Subscription(this.services, {
        queue: topology.names.dueQueue(exchange),
        prefetch: RELAY_PREFETCH,
        isInternal: true,
        isOptional: () => !this.sure.has(exchange),
        receive: (message) => relay.receive(message),
        repair: () => topology.ensure(this.ladder.dueTopology(exchange)),
      });
      this.relays.set(exchange, subscription);
    }
    void subscription.start();
  }
}
