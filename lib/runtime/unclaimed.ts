import type { Consumer } from '../consuming/consumer.js';
import { FailurePolicy } from '../consuming/outcome/failure-policy.js';
import { RetrySchedule } from '../consuming/outcome/retry-schedule.js';
import { EventJob, type EventHandler } from '../consuming/pipeline/event-job.js';
import { queueAddress, originalAddressHeaders } from '../forwarding/republisher.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import type { Timer } from '../util/clock.js';
import { asCount } from '../message/headers.js';
import { Header } from '../message/stored-format.js';
import type { RpcProtocol } from '../rpc/protocol.js';
import { timeLeft } from '../rpc/request-job.js';
import { refuseRequest } from '../rpc/send-reply.js';
import { hasSingleActiveConsumer } from '../topology/plan/topology.js';
import { formatDuration } from '../util/duration.js';
import { quote } from '../util/errors.js';
import { ThrottledLog } from '../util/logger.js';
import { RecentMap } from '../util/recent-map.js';
import { CONSUMING, UNCLAIMED } from '../util/tuning/consuming.js';
import { ignore, sleep } from '../util/waiting.js';
import type { Services } from './services.js';

/** The unmatched messages for which a source has handed its queue over since some time. */
interface HandoverRound {
  since: number;
  identities: Set<string>;
  /** Whether one of them has come back here. There is then no further handover until `pause` after `since`. */
  hasFailed: boolean;
  pause: number;
}

const endOf = ({ since, hasFailed, pause }: HandoverRound): number =>
  since + (hasFailed ? pause : UNCLAIMED.handoverInterval);

/**
 * A message also comes back when the instance that has its method gives the queue up before it has started the message,
 * as it does to spread partitions. So the first pause is short.
 */
function roundAfter(last: HandoverRound | undefined, now: number): HandoverRound {
  const { firstHandoverPause, handoverInterval } = UNCLAIMED;
  const isRepeat = last?.hasFailed && now < endOf(last) + handoverInterval;
  const pause = isRepeat ? Math.min(2 * last.pause, handoverInterval) : firstHandoverPause;
  return { since: now, identities: new Set(), hasFailed: false, pause };
}

/**
 * Deals with messages that match no method in this instance. During a deploy, another version may have a method for
 * them, so they are offered to other instances.
 */
export class Unclaimed {
  private readonly warnings: ThrottledLog;
  /** When each unmatched address was first and last seen. A long gap resets the first time. */
  private readonly sightings = new RecentMap<string, { since: number; last: number }>(CONSUMING.messageCacheSize);
  /** By source. */
  private readonly rounds = new Map<string, HandoverRound>();
  private readonly reminders = new Map<string, Timer>();
  private count?: { consumers: Promise<number>; at: number };

  constructor(
    private readonly services: Services,
    private readonly consumer: Consumer,
    private readonly protocol: RpcProtocol,
    private readonly deadLetter: (message: ReceivedMessage, error: Error) => void,
  ) {
    this.warnings = new ThrottledLog(services.logger);
  }

  add(message: ReceivedMessage, isRequest: boolean, explain: () => Error): void {
    const error = explain();
    if (this.tryHandOver(message)) return this.consumer.sourceOf(message).requeue([message]);
    if (isRequest) return void this.offerRequest(message, error);
    const { unclaimedTimeout } = this.services;
    // Only the scheduled waits count. During an outage, no instance had a chance to take the message.
    const waited = asCount(message.wireHeaders[Header.unclaimedFor]) ?? 0;
    if (waited < unclaimedTimeout)
      this.warnings.report(
        `${error.message} Such messages wait ${formatDuration(unclaimedTimeout)} for an instance that takes them.`,
      );
    const key = this.consumer.settings.keyOf?.(message);
    if (key === undefined) void this.offerEvent(message, waited, error);
    else if (waited < unclaimedTimeout) this.hold(message, key, error);
    else this.deadLetter(message, error);
  }

  close(): void {
    for (const timer of this.reminders.values()) timer.cancel();
  }

  /**
   * Offers the event to the running instances, then waits with backoff for a deploy, and finally offers it to the
   * running instances again.
   */
  private async offerEvent(event: ReceivedMessage, waited: number, error: Error): Promise<void> {
    const { each, least, most } = UNCLAIMED.quickOffers;
    const consumers = await this.consumers();
    const offers = asCount(event.wireHeaders[Header.unclaimedOffers]) ?? 0;
    const isQuick = consumers > 1 && offers < Math.min(most, Math.max(least, each * consumers));
    const left = this.services.unclaimedTimeout - waited;
    if (!isQuick && left <= 0) return this.deadLetter(event, error);
    const delay = isQuick
      ? 0
      : Math.ceil(Math.min(left, Math.max(UNCLAIMED.minEventWait, waited * UNCLAIMED.eventBackoff)));
    const isLastWait = !isQuick && delay >= left;
    const headers = { [Header.unclaimedFor]: waited + delay, [Header.unclaimedOffers]: isLastWait ? 0 : offers + 1 };
    if (event.claim('deferred')) await this.consumer.move(event, { kind: 'deferred', delay, headers });
  }

  /**
   * Hands the queue to the next instance, and returns whether it did.
   *
   * No other instance gets a message while this one is the single active consumer, and a quorum queue does not report
   * whether another is waiting. A handover delays the other messages, so it backs off while it does not help.
   */
  private tryHandOver(message: ReceivedMessage): boolean {
    const { consumer } = this;
    const source = consumer.sourceOf(message);
    if (!hasSingleActiveConsumer(this.services.topology.queue(source.name))) return false;
    const now = consumer.clock.now();
    let round = this.rounds.get(source.name);
    if (round?.identities.has(message.identity)) round.hasFailed = true;
    if (!round || now >= endOf(round)) round = roundAfter(round, now);
    if (round.hasFailed) return false;
    if ([message, ...consumer.workload.waitingOf(source)].some((each) => source.deliveryLimit.isNearFor(each)))
      return false;
    round.identities.add(message.identity);
    this.rounds.set(source.name, round);
    consumer.handOver(source);
    return true;
  }

  /** Later messages of its key must not pass it, so it waits here for another instance. */
  private hold(message: ReceivedMessage, key: string, error: Error): void {
    const { consumer, services } = this;
    const now = consumer.clock.now();
    const earlier = this.sightings.get(error.message);
    const since = earlier && now - earlier.last < 2 * services.unclaimedTimeout ? earlier.since : now;
    this.sightings.set(error.message, { since, last: now });
    const rules = { name: 'The consumer', schedule: new RetrySchedule(), keepsOrder: true, canHoldFailures: false };
    const reload = (): Promise<never> => Promise.reject(error);
    const failures = new FailurePolicy(rules, services.logger);
    const handler: EventHandler = { ...rules, invoke: ignore, ack: 'on-success', failures, reload };
    const job = new EventJob(consumer, handler, [message], undefined);
    job.key = key;
    job.notBefore = since + services.unclaimedTimeout;
    job.load = reload;
    consumer.workload.reader.charge(message);
    consumer.schedule(job);
    this.scheduleHandover(message);
  }

  private scheduleHandover(message: ReceivedMessage): void {
    const { clock } = this.consumer;
    const round = this.rounds.get(message.source);
    const pauseLeft = round ? Math.ceil(endOf(round) - clock.now()) : 0;
    const remind = (): void => {
      if (message.isUnsettled && !this.tryHandOver(message)) this.scheduleHandover(message);
    };
    this.reminders.get(message.source)?.cancel();
    this.reminders.set(message.source, clock.setTimer(pauseLeft > 0 ? pauseLeft : UNCLAIMED.handoverInterval, remind));
  }

  private async offerRequest(request: ReceivedMessage, error: Error): Promise<void> {
    const { services, consumer } = this;
    const { republisher, publisher } = services;
    const now = consumer.clock.now();
    const since = Math.min(now, asCount(request.wireHeaders[Header.unclaimedSince]) ?? Math.floor(now));
    const waited = now - since;
    const left = timeLeft(request, now);
    const isAlone = request.wireHeaders[Header.unclaimedSince] === undefined && (await this.consumers(0)) === 1;
    // The caller hears of it well before its deadline.
    if (isAlone || waited >= Math.min(UNCLAIMED.requestWait, left ?? Infinity))
      return refuseRequest(services, this.protocol, request, { kind: 'error', isUnserved: true }, error);
    const pause = Math.min(UNCLAIMED.maxRequestPause, Math.floor(waited * UNCLAIMED.requestBackoff));
    if (pause > 0) await sleep(pause, consumer.clock);
    if (!request.claim('deferred')) return;
    const copy = republisher.copy(request, queueAddress(request.queue), {
      ...originalAddressHeaders(request, 1),
      [Header.unclaimedSince]: since,
      [Header.rpcStream]: request.wireHeaders[Header.rpcStream],
    });
    if (left !== undefined) copy.properties.expiration = String(Math.max(1, left - pause));
    await republisher.move(request, (terms) => publisher.send(copy, terms));
  }

  /** How many consume the queue, this one included. Messages that come together share one question. */
  private consumers(maxAge: number = UNCLAIMED.consumerCountTtl): Promise<number> {
    const { queue, clock } = this.consumer;
    if (this.count && clock.now() - this.count.at < maxAge) return this.count.consumers;
    const count = {
      at: Infinity,
      consumers: this.services.connector
        .withChannel(`count the consumers of ${quote(queue)}`, (channel) => channel.checkQueue(queue))
        .then(
          ({ consumers }) => Math.max(1, consumers),
          () => 1,
        )
        .finally(() => (count.at = clock.now())),
    };
    return (this.count = count).consumers;
  }
}
