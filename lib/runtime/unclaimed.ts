import type { Consumer } from '../consuming/consumer.js';
import { EventJob } from '../consuming/pipeline/event-job.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { queueAddress } from '../forwarding/republisher.js';
import { returnAddress, type FailurePolicy } from '../dead-letter/failure-policy.js';
import { asCount } from '../message/headers.js';
import { Header } from '../message/stored-format.js';
import type { RpcProtocol } from '../rpc/protocol.js';
import { timeLeft } from '../rpc/request-job.js';
import { refuseRequest } from '../rpc/send-reply.js';
import { hasSingleActiveConsumer } from '../topology/plan/topology.js';
import { CONSUMING, UNCLAIMED } from '../util/defaults.js';
import { formatDuration } from '../util/duration.js';
import { quote } from '../util/errors.js';
import { ThrottledLog } from '../util/logger.js';
import { realNow } from '../util/real-time.js';
import { RecentMap } from '../util/recent-map.js';
import { ignore, sleep } from '../util/waiting.js';
import type { Services } from './services.js';

/** Deals with messages that no method here takes. During a deploy another version's may, so they are offered again. */
export class Unclaimed {
  private readonly warnings: ThrottledLog;
  /** When each address was first met. */
  private readonly firstSeen = new RecentMap<string, number>(CONSUMING.remembered);
  /** By source. */
  private readonly madeWayAt = new Map<string, number>();
  private count?: { consumers: Promise<number>; at: number };

  constructor(
    private readonly services: Services,
    private readonly consumer: Consumer,
    private readonly failures: FailurePolicy,
    private readonly protocol: RpcProtocol,
  ) {
    this.warnings = new ThrottledLog(services.logger);
  }

  add(message: ReceivedMessage, isRequest: boolean, error: Error): void {
    if (this.makeWay(message)) return;
    if (isRequest) return void this.offerRequest(message, error);
    const { unclaimedTimeout } = this.services;
    // Only the waits that were asked for count: during an outage it was offered to nobody.
    const waited = asCount(message.wireHeaders[Header.unclaimedFor]) ?? 0;
    if (waited >= unclaimedTimeout) return this.failures.turnAway(message, error);
    this.warnings.report(
      `${error.message} Such messages wait ${formatDuration(unclaimedTimeout)} for an instance that takes them.`,
    );
    const key = this.consumer.settings.keyOf?.(message);
    if (key !== undefined) return this.hold(message, key, error);
    void this.consumers().then((consumers) => {
      // Ever less often, but often enough to meet each instance many times.
      const wait = Math.max(UNCLAIMED.leastWait, waited * UNCLAIMED.backoff) / consumers;
      const delay = Math.ceil(Math.min(wait, unclaimedTimeout - waited));
      this.failures.defer(message, delay, { [Header.unclaimedFor]: waited + delay });
    });
  }

  /**
   * No other instance gets a message while this is the single active consumer, and a quorum queue does not tell whether
   * any waits. Each return counts against the messages that are held, so it is tried rarely. True if they go back.
   */
  private makeWay(message: ReceivedMessage): boolean {
    const { consumer } = this;
    const { source } = message;
    if (!hasSingleActiveConsumer(this.services.topology.queue(source))) return false;
    const now = consumer.clock.now();
    if (now - (this.madeWayAt.get(source) ?? -Infinity) < UNCLAIMED.makeWayEvery) return false;
    const intake = consumer.intakes.get(source)!;
    if (!intake.canReturn(message)) return false;
    this.madeWayAt.set(source, now);
    intake.renew();
    return intake.turnsBack(message);
  }

  /** Later ones of its key must not pass it, so it waits here for another instance. */
  private hold(message: ReceivedMessage, key: string, error: Error): void {
    const { consumer, failures } = this;
    const since = this.firstSeen.get(error.message) ?? consumer.clock.now();
    this.firstSeen.set(error.message, since);
    const handler = { name: 'The consumer', invoke: ignore, ack: 'on-success', keepsOrder: true, failures } as const;
    const job = new EventJob(consumer, handler, [message], undefined);
    job.key = key;
    job.notBefore = since + this.services.unclaimedTimeout;
    job.load = () => Promise.reject(error);
    consumer.workload.reader.charge(message);
    consumer.schedule(job);
    consumer.intakes.get(message.source)!.remind(UNCLAIMED.makeWayEvery, () => {
      if (message.outcome === undefined && message.channel.isOpen) this.makeWay(message);
    });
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
    const pause = Math.min(UNCLAIMED.longestPause, Math.floor(waited * UNCLAIMED.backoff));
    if (pause > 0) await sleep(pause, consumer.clock);
    if (!request.claim('deferred')) return;
    const copy = republisher.copy(request, queueAddress(request.queue), {
      ...returnAddress(request, 1),
      [Header.unclaimedSince]: since,
      [Header.rpcStream]: request.wireHeaders[Header.rpcStream],
    });
    if (left !== undefined) copy.properties.expiration = String(Math.max(1, left - pause));
    await republisher.move(request, (terms) => publisher.send(copy, terms));
  }

  /** How many consume the queue, this one included. Messages that come together share one question. */
  private consumers(maxAge: number = UNCLAIMED.countAge): Promise<number> {
    const { queue } = this.consumer;
    if (this.count && realNow() - this.count.at <= maxAge) return this.count.consumers;
    const count = {
      at: Infinity,
      consumers: this.services.connector
        .withChannel(`count the consumers of ${quote(queue)}`, (channel) => channel.checkQueue(queue))
        .then(
          ({ consumers }) => Math.max(1, consumers),
          () => 1,
        )
        .finally(() => (count.at = realNow())),
    };
    return (this.count = count).consumers;
  }
}
