import { BrokerError } from '../broker-error.js';
import { ClassicQueue } from './classic-queue.js';
import type { EncodedMessage } from './encoding.js';
import type { Outcome, Target } from './queue.js';
import { preconditionFailed } from './refusals.js';
import type { QueuedMessage } from './queued-message.js';
import { byDeliveryTag, type Pending } from './unacked.js';
import type { VirtualHost } from './virtual-host.js';

const RESOURCE_ERROR = 506;

/** A message that has been checked and routed. */
export interface Publication {
  readonly published: EncodedMessage;
  readonly message: QueuedMessage;
  readonly mandatory: boolean;
  readonly targets: Target[];
}

/** What a channel has done since its last commit. */
export class Transaction {
  private readonly publications: Publication[] = [];
  private readonly settlements: { deliveries: Pending[]; outcome: Outcome }[] = [];

  constructor(private readonly host: VirtualHost) {}

  get settled(): Pending[] {
    return this.settlements.flatMap(({ deliveries }) => deliveries);
  }

  publish(publication: Publication): void {
    this.publications.push(publication);
  }

  /** RabbitMQ applies consecutive settlements of the same kind as one. */
  settle(deliveries: Pending[], outcome: Outcome): void {
    const last = this.settlements.at(-1);
    const isAlike =
      last?.outcome.action === outcome.action &&
      (last.outcome.failed === outcome.failed || !this.host.traits.tellsFailuresFromReturns);
    if (!isAlike) this.settlements.push({ deliveries, outcome });
    else for (const pending of deliveries) last.deliveries.push(pending);
  }

  /** `enqueue` returns the queues that refused the message. */
  commit(
    enqueue: (publication: Publication) => Target[] | undefined,
    settle: (deliveries: Pending[], outcome: Outcome) => void,
  ): void {
    let isPartial = false;
    for (const publication of this.publications) {
      const refusers = enqueue({ ...publication, targets: this.targetsNow(publication) });
      // A quorum queue refuses so early that RabbitMQ forgets it, and commits without the message.
      if (refusers?.every((queue) => queue instanceof ClassicQueue)) isPartial = true;
    }
    for (const { deliveries, outcome } of this.settlements.splice(0)) settle(deliveries.sort(byDeliveryTag), outcome);
    if (isPartial) throw preconditionFailed('partial tx completion');
  }

  private targetsNow({ message, targets }: Publication): Target[] {
    if (message.exchange !== '' || this.host.traits.commitNeedsItsQueues)
      return targets.flatMap((target) => this.now(target));
    // The default exchange routes to names, which may have got their queues since.
    return [...new Set(message.routingKeys)].flatMap((name) => this.host.queues.get(name) ?? []);
  }

  /** What has become of a queue since the message was routed to it. */
  private now(target: Target): Target | [] {
    if (!target.isDeleted) return target;
    const successor = this.host.queues.get(target.name);
    if (!this.host.traits.commitNeedsItsQueues) return successor ?? [];
    if (successor) return target instanceof ClassicQueue ? target : successor;
    const queue = `{resource,<<"/">>,queue,<<"${target.name}">>}`;
    throw new BrokerError(RESOURCE_ERROR, `RESOURCE_ERROR - failed to deliver message: {not_found,${queue}}`);
  }
}
