import type { Consumer } from '../consuming/consumer.js';
import type { EventHandler } from '../consuming/pipeline/event-job.js';
import { EventJobs } from '../consuming/event-jobs.js';
import type { Read } from '../consuming/pipeline/reader.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { FailurePolicy } from '../dead-letter/failure-policy.js';
import type { Parking } from '../forwarding/parking.js';
import { RetrySchedule } from '../dead-letter/retry-schedule.js';
import { CheckedRequestJob } from '../rpc/checked-request-job.js';
import { RequestJob, type RequestHandler } from '../rpc/request-job.js';
import { refuseRequest } from '../rpc/send-reply.js';
import { CONSUMING } from '../util/defaults.js';
import { toMilliseconds } from '../util/duration.js';
import { ignore } from '../util/waiting.js';
import { keepsOrder } from './plan-flow.js';
import type { PlannedHandler } from './planned-handler.js';
import type { QueuePlan } from './queue-plan.js';
import type { Match, Routing } from './routing.js';
import type { Services } from './services.js';
import { Unclaimed } from './unclaimed.js';

interface Target {
  events: EventJobs;
  request: RequestHandler;
  failures: FailurePolicy;
}

/** The way in for every kind of queue: finds a message's handler, decodes and checks it, and schedules it. */
export class Inbound {
  private readonly targets = new Map<PlannedHandler, Target>();
  /** For messages that reach no handler. */
  private readonly failures: FailurePolicy;
  private readonly unclaimed: Unclaimed;

  constructor(
    private readonly services: Services,
    private readonly plan: QueuePlan,
    private readonly parking: Parking,
    private readonly routing: Routing,
    private readonly consumer: Consumer,
  ) {
    this.failures = new FailurePolicy(services, { name: 'The consumer', parking, schedule: new RetrySchedule() });
    this.unclaimed = new Unclaimed(services, consumer, this.failures, routing.protocol);
  }

  readonly read: Read = (message) => {
    let match: Match | undefined;
    let payload: unknown;
    try {
      match = this.routing.match(message);
      if (!match.isRequest && this.parkIfWornOut(message)) return undefined;
      if (!match.handler) return void this.unclaimed.add(message, match.isRequest, this.routing.unmatched(message));
      payload = this.open(message, match);
    } catch (error) {
      return void this.refuse(message, match, error);
    }
    if (!(payload instanceof Promise)) return void this.schedule(message, match, payload);
    return payload.then(
      (value) => (this.consumer.holds(message) ? this.schedule(message, match, value) : undefined),
      (error: unknown) => this.refuse(message, match, error),
    );
  };

  /** The checked payload, or a promise of it. */
  private open(message: ReceivedMessage, { handler, body }: Match): unknown {
    const { check, options } = handler!;
    const payload = body ?? this.decode(message, options.raw);
    if (!check) return payload;
    return payload instanceof Promise ? payload.then(check) : check(payload);
  }

  private decode(message: ReceivedMessage, raw?: boolean): unknown {
    const { codecs } = this.services;
    const { delivery } = message;
    // A body that could not be decoded is just what a dead-letter handler is there for.
    const { holdsDeadLetters } = this.plan;
    if (raw || !codecs.isCompressed(delivery.properties)) {
      if (!holdsDeadLetters) return codecs.decode(delivery, raw);
      return raw ? delivery.content : codecs.decodeOrBytes(delivery);
    }
    const decoded = codecs.decodeLarge(delivery).then(({ payload, size }) => {
      message.size = size;
      return payload;
    });
    return holdsDeadLetters ? decoded.catch(() => delivery.content) : decoded;
  }

  private schedule(message: ReceivedMessage, { handler, isRequest }: Match, payload: unknown): void {
    const { consumer } = this;
    const target = this.targetOf(handler!);
    if (!isRequest) return target.events.add(message, payload);
    consumer.workload.reader.charge(message);
    const Job = target.request.contract ? CheckedRequestJob : RequestJob;
    consumer.schedule(new Job(consumer, this.services, target.request, message, payload));
  }

  private refuse(message: ReceivedMessage, match: Match | undefined, error: unknown): void {
    const { protocol, detailsOf } = this.routing;
    if (match ? match.isRequest : message.delivery.properties.replyTo)
      return refuseRequest(this.services, protocol, message, { kind: 'error', details: detailsOf(error) }, error);
    (match?.handler ? this.targetOf(match.handler).failures : this.failures).turnAway(message, error);
  }

  /** RabbitMQ 4 drops a message at its twentieth return if the queue has nowhere to send it. */
  private parkIfWornOut(message: ReceivedMessage): boolean {
    const returns = message.deliveryCount;
    if (returns < CONSUMING.returnsBeforeParking || this.plan.holdsDeadLetters || this.parking.isBackedByBroker)
      return false;
    const error = { name: 'DeliveryLimit', message: `It came back unsettled ${returns} times.` };
    this.failures.turnAway(message, error, 'delivery_limit');
    return true;
  }

  private targetOf(planned: PlannedHandler): Target {
    let target = this.targets.get(planned);
    if (!target) this.targets.set(planned, (target = this.createTarget(planned)));
    return target;
  }

  private createTarget(planned: PlannedHandler): Target {
    const { services, parking, consumer, routing } = this;
    const { name, invoke, around, disclose = ignore, options, deadLetter, schedule } = planned;
    const { retryIf } = deadLetter;
    const failures = new FailurePolicy(services, { name, parking, schedule, retryIf, breaker: consumer.breaker });
    const event: EventHandler = {
      name,
      invoke,
      around,
      ack: options.ack ?? 'on-success',
      timeout: options.timeout === undefined ? undefined : toMilliseconds(options.timeout, 'timeout'),
      batch: options.batch && { ...options.batch, wait: toMilliseconds(options.batch.wait, 'batch.wait') },
      orderBy: options.orderBy?.bind(options),
      keepsOrder: keepsOrder(planned, consumer.settings),
      failures,
    };
    const reload = (message: ReceivedMessage): Promise<unknown> =>
      new Promise((resolve) => resolve(this.open(message, routing.match(message))));
    return {
      events: new EventJobs(consumer, event, reload),
      request: { name, invoke, around, disclose, protocol: routing.protocol, contract: planned.contract },
      failures,
    };
  }
}
