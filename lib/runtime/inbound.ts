import type { Consumer, MessageReader } from '../consuming/consumer.js';
import { keepsCrashing } from '../consuming/crashes/crash-score.js';
import { FailurePolicy } from '../consuming/outcome/failure-policy.js';
import type { EventHandler } from '../consuming/pipeline/event-job.js';
import { scheduleEvent } from '../consuming/pipeline/event-jobs.js';
import type { Read } from '../consuming/pipeline/reader.js';
import type { Parking } from '../forwarding/parking.js';
import { describeError, describeMessage } from '../message/describe.js';
import type { DeadLetterInfo } from '../receiving/death-record.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { CheckedRequestJob } from '../rpc/checked-request-job.js';
import { RequestJob, type RequestHandler } from '../rpc/request-job.js';
import { refuseRequest } from '../rpc/send-reply.js';
import { SeenTicks } from '../schedules/ticks.js';
import { toMilliseconds } from '../util/duration.js';
import { NonRetryableError, quote } from '../util/errors.js';
import { CONSUMING } from '../util/tuning/consuming.js';
import { ignore } from '../util/waiting.js';
import { PassedOver } from './passed-over.js';
import { keepsOrder } from './plan-flow.js';
import type { PlannedHandler } from './planned-handler.js';
import type { QueuePlan } from './queue-plan.js';
import type { Match, Routing } from './routing.js';
import type { Services } from './services.js';
import { Unclaimed } from './unclaimed.js';

interface Target {
  event: EventHandler;
  request: RequestHandler;
}

/**
 * The entry point for the messages of every kind of queue. It finds a message's handler, decodes and checks the body,
 * and schedules a job.
 */
export class Inbound implements MessageReader {
  private readonly targets = new Map<PlannedHandler, Target>();
  private readonly unclaimed: Pick<Unclaimed, 'add' | 'close'>;
  private readonly ticks?: SeenTicks;

  constructor(
    private readonly services: Services,
    private readonly plan: QueuePlan,
    private readonly parking: Parking,
    private readonly routing: Routing,
    private readonly consumer: Consumer,
  ) {
    const deadLetter = (message: ReceivedMessage, error: Error): void => this.deadLetter(message, error);
    this.ticks = plan.cron && new SeenTicks();
    this.unclaimed = plan.stream
      ? new PassedOver(deadLetter)
      : new Unclaimed(services, consumer, routing.protocol, deadLetter);
  }

  readonly read: Read = (message) => {
    let match: Match | undefined;
    let handler: PlannedHandler | undefined;
    let payload: unknown;
    if (this.ticks?.isDuplicate(message)) return void message.ack();
    if (message.delivery.redelivered && this.screenRedelivery(message)) return undefined;
    try {
      match = this.routing.match(message);
      handler = match.handler;
      if (!handler) return void this.unclaimed.add(message, match.isRequest, () => this.routing.unmatched(message));
      payload = this.open(message, handler, match.body);
    } catch (error) {
      return void this.refuse(message, match, error);
    }
    if (!(payload instanceof Promise)) return void this.schedule(message, handler, match, payload);
    return payload.then(
      (value) => (this.requeueIfSourceStopped(message) ? undefined : this.schedule(message, handler, match, value)),
      (error: unknown) => this.refuse(message, match, error),
    );
  };

  close(): void {
    this.unclaimed.close();
  }

  /** The checked payload, or a promise of it. */
  private open(message: ReceivedMessage, { check, options }: PlannedHandler, body?: object): unknown {
    if (message.lostHeaders)
      throw new NonRetryableError(
        `Its stream dropped or changed these headers, which were too large to carry: ${message.lostHeaders.map(quote).join(', ')}.`,
      );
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

  private schedule(message: ReceivedMessage, handler: PlannedHandler, match: Match, payload: unknown): void {
    const { consumer } = this;
    const { event, request } = this.targetOf(handler);
    try {
      if (!match.isRequest) return scheduleEvent(consumer, event, message, payload);
    } catch (error) {
      return this.refuse(message, match, error);
    }
    consumer.workload.reader.charge(message);
    const Job = request.contract ? CheckedRequestJob : RequestJob;
    consumer.schedule(new Job(consumer, this.services, request, message, payload));
  }

  /** Its source may have stopped while the message was being read. Returns whether it has. */
  private requeueIfSourceStopped(message: ReceivedMessage): boolean {
    const source = this.consumer.sourceOf(message);
    if (source.holds(message)) return false;
    source.requeue([message]);
    return true;
  }

  /** Checks a redelivered message. If it must not run, this requeues or dead-letters it, and returns true. */
  private screenRedelivery(message: ReceivedMessage): boolean {
    if (this.requeueIfSourceStopped(message)) return true;
    const { deliveryCount } = message;
    const limit = this.consumer.sourceOf(message).deliveryLimit.value;
    // RabbitMQ drops a message at the limit of a queue that has nowhere to send it.
    const wouldBeDropped =
      deliveryCount >= limit * CONSUMING.shareOfDeliveryLimit &&
      !this.plan.holdsDeadLetters &&
      !this.parking.isBackedByBroker;
    if (!keepsCrashing(message) && !wouldBeDropped) return false;
    const error = wouldBeDropped
      ? { name: 'DeliveryLimit', message: `It was requeued ${deliveryCount} times without an ack.` }
      : {
          name: 'ProcessCrashed',
          message:
            'Its process died or lost its connection each time that it ran, also when it ran alone. Fix the cause, and replay it.',
        };
    const { servesRequests, routesByPattern } = this.plan.kind;
    if (servesRequests ?? routesByPattern) this.refuse(message, undefined, error, 'delivery_limit');
    else this.deadLetter(message, error, 'delivery_limit');
    return true;
  }

  private refuse(
    message: ReceivedMessage,
    match: Match | undefined,
    error: unknown,
    reason?: DeadLetterInfo['reason'],
  ): void {
    const { protocol, detailsOf } = this.routing;
    const isRequest = match ? match.isRequest : message.delivery.properties.replyTo;
    if (!isRequest) return this.deadLetter(message, error, reason, match?.handler?.name);
    this.services.crashGuard.forget(message);
    refuseRequest(this.services, protocol, message, { kind: 'error', details: detailsOf(error) }, error);
  }

  /** For a message that no handler could be run for. */
  private deadLetter(
    message: ReceivedMessage,
    error: unknown,
    reason?: DeadLetterInfo['reason'],
    name = 'The consumer',
  ): void {
    const { consumer } = this;
    const { crashGuard, logger, telemetry } = this.services;
    if (!message.claim('dead-lettered')) return;
    // Until its dead letter is confirmed, the message can come again. Its crash score must then keep it from running.
    void consumer
      .move(message, { kind: 'dead-lettered', error, reason })
      .then((isMoved) => isMoved && crashGuard.forget(message));
    logger.error(
      `${name} cannot take ${describeMessage(message)}: ${describeError(error)} — ${consumer.mover.describe(message)}.`,
    );
    telemetry.process(message.queue, message.delivery, message.attempt)?.end('dead-lettered', error);
  }

  private targetOf(planned: PlannedHandler): Target {
    let target = this.targets.get(planned);
    if (!target) this.targets.set(planned, (target = this.createTarget(planned)));
    return target;
  }

  private createTarget(planned: PlannedHandler): Target {
    const { services, consumer, routing } = this;
    const { name, invoke, around, disclose = ignore, options, deadLetter, schedule } = planned;
    const rules = {
      name,
      schedule,
      retryIf: deadLetter.retryIf,
      keepsOrder: keepsOrder(planned, consumer.settings),
      breaker: consumer.breaker,
      canHoldFailures: [...consumer.sources.values()].every((source) => source.canLookFurther),
    };
    const event: EventHandler = {
      name,
      invoke,
      around,
      ack: options.ack ?? 'on-success',
      timeout: options.timeout === undefined ? undefined : toMilliseconds(options.timeout, 'timeout'),
      batch: options.batch && { ...options.batch, wait: toMilliseconds(options.batch.wait, 'batch.wait') },
      orderBy: options.orderBy?.bind(options),
      keepsOrder: rules.keepsOrder,
      failures: new FailurePolicy(rules, services.logger),
      reload: (message) => new Promise((resolve) => resolve(this.open(message, planned, routing.match(message).body))),
    };
    return {
      event,
      request: { name, invoke, around, disclose, protocol: routing.protocol, contract: planned.contract },
    };
  }
}
