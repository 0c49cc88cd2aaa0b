import { notSent } from '../message/compose.js';
import type { WireMessage } from '../message/message.js';
import type { Staged } from '../publishing/commit.js';
import type { SendTerms } from '../publishing/publisher.js';
import type { HealthChecks } from '../telemetry/health-checks.js';
import type { Telemetry } from '../telemetry/telemetry.js';
import type { TopologyNeed } from '../topology/plan/plan-topology.js';
import { refuse } from '../util/checks.js';
import { quote, TopologyError, UnroutableError } from '../util/errors.js';
import { DELAYS } from '../util/tuning/delays.js';
import { sleep } from '../util/waiting.js';
import { wrap } from './delayed.js';
import { checkDelay, Ladder, queuesFor, rungFor, rungsOf, SECOND } from './ladder.js';
import type { LastHops } from './last-hops.js';
import { Relay, type RelayServices } from './relay.js';

/** Publishes delayed messages, and owns this application's relay. */
export class Delayer {
  readonly relay: Relay;
  private readonly ladder: Ladder;
  /** When the last of the delays that the application asked for is due. */
  private lastDue?: number;

  constructor(
    private readonly services: RelayServices & { health: HealthChecks; telemetry: Telemetry },
    lastHops: LastHops,
  ) {
    const { topology, logger, health, telemetry } = services;
    this.ladder = new Ladder(topology, logger);
    const relay = (this.relay = new Relay(services, this.ladder, lastHops));
    health.add(() => ({ problem: relay.problem, fields: { delays: relay.health } }));
    const attributes = { 'messaging.destination.name': topology.names.dueQueue };
    telemetry.gauge({
      name: 'warren.delays.due',
      unit: '{message}',
      description: 'Delayed messages that are due and have not arrived',
      observe: (record) => record(relay.health.due, attributes),
    });
    telemetry.gauge({
      name: 'warren.delays.oldest_age',
      unit: 's',
      description: 'How long ago the oldest of them that this process has seen fell due',
      observe: (record) => record(relay.health.oldestAge / 1000, attributes),
    });
  }

  /** Puts delays that are known in advance into the plan: they fail at start-up if they must, and are not late the first time. */
  need(origin: string, delays: Iterable<number>): TopologyNeed {
    this.relay.isNeeded = true;
    // The one-second queue is always needed, as the fallback for any delay queue that is missing.
    const rungs = [SECOND, ...Array.from(delays, rungsOf).flat()];
    return { origin, generated: { queues: queuesFor(this.services.topology.names, rungs) } };
  }

  send(message: WireMessage, delay: number, terms: SendTerms): Promise<void> {
    return delay === 0 ? this.services.publisher.send(message, terms) : this.sendDelayed(message, delay, terms);
  }

  /**
   * Turns a delayed message into a publish to a delay queue. Terms with no timeout mean that it is the library's own
   * copy, such as a retry.
   */
  stage(message: WireMessage, delay: number, terms: SendTerms): Staged {
    if (delay === 0) return { message, terms };
    const { ladder } = this;
    const { clock } = this.services.connector;
    const { timeout, signal, isWanted, onUnsaved, mandatory } = terms;
    const isCall = timeout !== undefined;
    try {
      checkDelay(delay);
      if (isCall && message.properties.userId !== undefined)
        refuse('A delayed message cannot have a userId, since another login may relay it. Put the name in a header.');
    } catch (error) {
      throw notSent(message.routingKey, error);
    }
    const dueAt = clock.after(delay);
    const waiting = wrap({ message, dueAt, mandatory }, '');
    this.relay.use();
    let left = delay;
    const prerequisite = (): Promise<void> | undefined => {
      // The delay is shortened only after a long wait to be sent, because an uneven delay passes through more queues.
      if (left - (dueAt - clock.now()) > DELAYS.notableWait) left = dueAt - clock.now();
      // A user's publish fails if its delay queue is missing. Any other message uses the delay queues that exist.
      const isStrict = isCall && left === delay;
      const rung = isStrict ? rungFor(delay) : ladder.choose(left);
      ladder.address(waiting, rung);
      const pending = this.checkDestination(message) ?? (isStrict ? ladder.require(rung) : ladder.prepare(rung));
      if (isCall && !pending) this.lastDue = Math.max(this.lastDue ?? 0, dueAt);
      return pending;
    };
    return {
      message: waiting,
      terms: { mandatory: true, timeout, signal, isWanted, onUnsaved, prerequisite, standsFor: message },
    };
  }

  /** After the last publish. */
  async close(): Promise<void> {
    await this.relay.close();
    const warning = await this.unattended();
    if (warning) this.services.logger.warn(warning);
  }

  /** A warning, if delays that this process asked for may be waiting and no other relays. */
  async unattended(): Promise<string | undefined> {
    const { lastDue } = this;
    // A quorum queue may count this process's own consumer for a moment longer.
    for (let checks = 0; lastDue !== undefined && checks < DELAYS.closingChecks; checks++) {
      if (checks > 0) await sleep(DELAYS.closingCheckInterval);
      const status = await this.relay.queueStatus();
      if (status && status.consumers > 0) continue;
      if (!status || (status.messages === 0 && lastDue <= this.services.connector.clock.now())) break;
      return (
        `Delayed messages are waiting, and nobody consumes ${quote(status.name)}. ` +
        'They arrive only while an application of this namespace, or "warren relay", is running.'
      );
    }
    return undefined;
  }

  private async sendDelayed(message: WireMessage, delay: number, terms: SendTerms): Promise<void> {
    const { publisher, connector } = this.services;
    const staged = this.stage(message, delay, terms);
    const started = connector.clock.now();
    try {
      await publisher.send(staged.message, staged.terms);
    } catch (error) {
      if (!(error instanceof UnroutableError)) throw error;
      // The queue that it was to wait in has been deleted.
      let repaired: Promise<void> | undefined;
      const prerequisite = (): Promise<void> | undefined =>
        repaired ? staged.terms.prerequisite!() : (repaired = this.services.topology.repair());
      const timeout = terms.timeout && Math.max(1, Math.round(terms.timeout - (connector.clock.now() - started)));
      await publisher.send(staged.message, { ...staged.terms, timeout, prerequisite }).catch((cause: unknown) => {
        if (!(cause instanceof UnroutableError)) throw cause;
        throw new TopologyError(
          `Queue ${quote(staged.message.routingKey)} does not exist. Import "warren topology --format definitions".`,
          { cause },
        );
      });
    }
  }

  /**
   * Checks the exchange now, so that a misspelt or forbidden one fails the publish, and not the delivery much later.
   */
  private checkDestination(message: WireMessage): Promise<void> | undefined {
    return message.exchange === '' ? undefined : this.services.publisher.checkAddress(message);
  }
}
