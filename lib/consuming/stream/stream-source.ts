import type { ConsumeOptions } from '../../broker/port.js';
import { readStreamDelivery } from '../../message/stream-headers.js';
import { ReceivedMessage } from '../../receiving/received-message.js';
import { awaitedStream, missingReplica } from '../../topology/reconcile/checks.js';
import { detached } from '../../util/async-context.js';
import { systemClock, type Timer } from '../../util/clock.js';
import { DEFAULTS } from '../../util/defaults.js';
import { messageOf, quote } from '../../util/errors.js';
import { ThrottledLog } from '../../util/logger.js';
import { CONSUMING } from '../../util/tuning/consuming.js';
import { STREAMS } from '../../util/tuning/streams.js';
import { backoff, settlesWithin, sleep } from '../../util/waiting.js';
import { StateLock, type StateHolder } from '../lock/state-lock.js';
import { Source, type SourceHost, type SourceServices, type SourceSettings } from '../source/source.js';
import { Feed } from './feed.js';
import { OwnPosition, type PositionStore } from './position-store.js';
import { describeGap, isPosition, offsetOf, takenOver, type Position, type StreamGap } from './position.js';
import { locate, pinnedTo, probe, type StreamStart } from './probe.js';
import { Reading } from './reading.js';

export interface StreamSettings {
  stream: string;
  group?: string;
  from: StreamStart;
}

const GAPS = {
  name: 'warren.stream.gaps',
  unit: '{gap}',
  description: 'Times that a reader found messages of its stream gone before it had read them.',
};

/** Reads a stream from a position, whenever it is this instance's turn. A `Feed` delivers, and a `Reading` keeps the position. */
export class StreamSource extends Source {
  /** A group's other source, which has its turns together with this one. */
  replays?: Source & { follow(): Promise<void> };
  private readonly store: PositionStore;
  private readonly feed: Feed;
  private readonly warnings: ThrottledLog;
  private reading?: Reading;
  /** Where it begins if no position is stored. */
  private beginning?: Position;
  /** When the application started, if the beginning could not be found then. */
  private missedStartAt?: number;
  /** The turn that it lost. It knows more than it could store. */
  private interrupted?: Position;
  /** Where the stream began, at some time after it had delivered the offset `until`. */
  private head = { first: 0, until: -1 };
  private begun?: Promise<void>;
  private isPumping = false;
  private isPumpDeferred = false;
  private isProbing = false;
  private awaitsLease = false;
  /** Its stream was missing, so all that is in it came after the application had started. */
  private hasAwaitedStream = false;
  private failure?: Error;
  private failures = 0;
  private retry?: Timer;

  constructor(
    services: SourceServices,
    host: SourceHost,
    settings: SourceSettings,
    private readonly rules: StreamSettings,
  ) {
    super(services, host, { ...settings, stream: rules.stream });
    const holder: StateHolder = { acquired: (state) => this.acquired(state), lost: () => this.lostTurn() };
    const budget = host.workload.reader.budget * STREAMS.feedShare;
    this.store = rules.group === undefined ? new OwnPosition(holder) : new StateLock(services, rules.group, holder);
    this.feed = new Feed(services.connector, this.subscription, rules.stream, budget, this.pump);
    this.warnings = new ThrottledLog(services.logger);
    this.missedStartAt = host.offlineStartAt;
  }

  /** While it is this instance's turn. */
  get position(): Position | undefined {
    return this.reading?.position;
  }

  get gap(): StreamGap | undefined {
    return this.reading?.gap;
  }

  override get isConsuming(): boolean {
    return !this.failure && this.store.isInLine && (!this.reading || this.feed.isConsuming);
  }

  override get isActive(): boolean {
    return this.state === 'consuming' && this.reading !== undefined;
  }

  override get problem(): Error | undefined {
    return this.failure ?? this.store.problem ?? this.feed.problem ?? (this.reading && super.problem);
  }

  override get unsettledCount(): number {
    return this.reading?.unsettledCount ?? 0;
  }

  override holds({ channel }: ReceivedMessage): boolean {
    return (this.state === 'consuming' || this.state === 'finishing') && channel === this.reading;
  }

  override admitsJobs(): boolean {
    if (this.store.mayWork) return true;
    if (this.awaitsLease) return false;
    this.awaitsLease = true;
    void this.store.whenMayWork().then((mayWork) => {
      this.awaitsLease = false;
      if (mayWork) this.host.wake();
    });
    return false;
  }

  override async start(): Promise<void> {
    this.isWanted = true;
    if (this.state !== 'stopped') return;
    this.state = 'consuming';
    await this.join();
  }

  /** It does not wait for running handlers, so that one of them may await it. */
  override async stop(): Promise<void> {
    const released = super.stop();
    if (this.isIdle) await released;
  }

  /** The position must be stored while the application can still publish. */
  override async drained(): Promise<void> {
    this.abandonJobs(this.reading);
    this.replays?.abandonJobs();
    await settlesWithin(CONSUMING.moveWait + STREAMS.lastSaveTimeout, this.restart());
  }

  override async close(): Promise<void> {
    this.retry?.cancel();
    this.endTurn();
    await Promise.all([super.close(), this.store.close()]);
  }

  /** No ack timeout applies to its messages. */
  override watch(): void {}

  requeue(messages: readonly ReceivedMessage[]): void {
    for (const message of messages) message.claim('handed-back');
  }

  override async endSession(): Promise<void> {
    const { reading } = this;
    if (reading) await this.services.crashGuard.endSession(reading, this.isWanted ? 'restarted' : 'stopped');
  }

  protected async completeRequeue(): Promise<void> {
    this.retry?.cancel();
    await Promise.all([this.feed.stop(), this.replays?.restart(), this.untilNoJobRuns()]);
    await this.services.republisher.finish(CONSUMING.moveWait, this.name);
    await settlesWithin(DEFAULTS.closeGrace, Promise.all([this.endSession(), this.host.savedWaits?.flushed()]));
    const { position } = this;
    this.endTurn();
    if (position) void this.store.save(position);
    await this.store.release();
  }

  protected resize(): void {}

  protected accepts(): boolean {
    // It goes one message past the budget, which makes the reader run its part batches.
    return this.unsettledCount < this.prefetchSize && (this.reading?.bytes ?? 0) <= this.host.workload.reader.budget;
  }

  protected override consumeOptions(): ConsumeOptions {
    return this.feed.optionsForConsumer();
  }

  protected override arrived(message: ReceivedMessage): void {
    this.feed.receive(message);
  }

  /** The messages that it holds do not depend on the feed's channel. */
  protected override lost(): void {}

  /**
   * Another instance of the group may be connected to a node that has a replica. While a handler runs, the turn cannot
   * pass anyway, so the feed goes on trying.
   */
  protected override refused(error: unknown): void {
    const missing = missingReplica(this.rules.stream, error);
    if (!missing || this.rules.group === undefined || !this.isIdle) return;
    this.failure = missing;
    this.handOver();
  }

  /** The beginning is found before the turn comes, so that `'next'` includes all that is published once the application has started. */
  private async join(): Promise<void> {
    const { connector, topology } = this.services;
    const { stream } = this.rules;
    const startedAt = connector.clock.now();
    try {
      if (this.failures > 0 && !this.hasAwaitedStream) await topology.repair();
      // After a failure, it lines up only once it can read.
      if (this.beginning && this.failure) await probe(connector, stream, 'first');
      this.beginning ??= await locate(connector, stream, this.from);
    } catch (error) {
      this.missedStartAt ??= startedAt;
      if (this.state !== 'consuming' || connector.isClosed) return;
      const awaited = awaitedStream(topology, stream, error);
      if (awaited) this.hasAwaitedStream = true;
      this.failure = connector.pair && (awaited ?? missingReplica(stream, error) ?? (error as Error));
      if (this.failure) this.warnings.report(messageOf(this.failure));
      this.retry = systemClock.setTimer(backoff(++this.failures), () => void this.join());
      return;
    }
    this.failure = undefined;
    this.failures = 0;
    if (this.state === 'consuming') await this.store.join();
    await this.begun;
  }

  /** The `from` option, with the meaning that it had when the application started. */
  private get from(): StreamStart {
    const { from } = this.rules;
    if (from === 'next' && this.hasAwaitedStream) return 'first';
    return this.missedStartAt === undefined ? from : pinnedTo(this.missedStartAt, from);
  }

  private acquired(state: unknown): void {
    const { beginning, interrupted, rules } = this;
    if (this.state !== 'consuming' || !beginning || this.reading) return;
    this.interrupted = undefined;
    if (!isPosition(state)) return this.beginTurn(beginning);
    if (state.stream !== rules.stream) {
      this.services.logger.warn(
        `${this.title} has read ${quote(state.stream)} so far. It now begins on ${quote(rules.stream)}, at its from option.`,
      );
      return this.beginTurn(beginning);
    }
    const isOwn = interrupted !== undefined && interrupted.turn === state.turn;
    this.beginTurn(takenOver(isOwn ? { ...interrupted, reach: state.reach } : state));
  }

  private beginTurn(position: Position): void {
    const store = (saved: Position): Promise<boolean> => this.store.save(saved);
    this.reading = new Reading(position, this.services.connector.clock, store, this.pumpLater);
    this.head = { first: 0, until: -1 };
    this.reading.save();
    // Standing in line has counted as consuming.
    this.subscription.isAnnounced ||= this.rules.group !== undefined;
    this.begun = Promise.all([this.feed.start(position), this.replays?.follow()]).then(() => this.host.wake());
  }

  private endTurn(): void {
    this.reading?.close();
    this.reading = undefined;
    void this.feed.stop();
  }

  private lostTurn(): void {
    const { reading } = this;
    if (!reading) return;
    this.interrupted = reading.position;
    this.endTurn();
    super.lost(new Error('another instance may have taken over its group'), reading);
    void this.replays?.restart();
  }

  private get isIdle(): boolean {
    return !this.hasRunningJobs && !this.replays?.hasRunningJobs;
  }

  private get title(): string {
    const { group } = this.rules;
    return group === undefined ? 'A stream consumer' : `The group ${quote(group)}`;
  }

  /** An ack comes from within a handler, whose async context must not reach the next message. */
  private readonly pumpLater = (): void => {
    if (this.isPumpDeferred || !(this.feed.first ?? this.feed.isRecreated)) return;
    this.isPumpDeferred = true;
    detached(() =>
      this.services.connector.clock.defer(() => {
        this.isPumpDeferred = false;
        this.pump();
      }),
    );
  };

  private readonly pump = (): void => {
    const { reading, feed } = this;
    if (!reading || this.isPumping || this.isProbing) return;
    this.isPumping = true;
    while (this.state === 'consuming' && feed.first && this.admit(reading, feed.first));
    this.isPumping = false;
    // What is left of the old stream exists only here, so it is finished first.
    if (feed.isRecreated && !feed.first && reading.unsettledCount === 0 && this.state === 'consuming') this.startOver();
  };

  /** Returns false if the message has to wait. */
  private admit(reading: Reading, arrival: ReceivedMessage): boolean {
    const { delivery } = arrival;
    const offset = offsetOf(delivery) ?? 0;
    const { expected } = reading;
    if (offset > expected && !this.crossGap(reading, offset)) return false;
    if (offset < reading.expected) return (this.feed.shift(), true);
    if (offset >= reading.reach) return (reading.extendPast(offset), false);
    if (!this.accepts()) return false;
    this.feed.shift();
    reading.take(offset, delivery);
    const { lostHeaders } = readStreamDelivery(delivery);
    const message = new ReceivedMessage(this.name, delivery, reading, arrival.consumerTag);
    message.queue = this.settings.queue;
    if (lostHeaders.length > 0) message.lostHeaders = lostHeaders;
    message.isSuspect = reading.isSuspect(offset);
    this.host.receive(message);
    return true;
  }

  /** Offsets have holes too. Messages are missing only if the stream no longer begins before them. */
  private crossGap(reading: Reading, offset: number): boolean {
    if (offset > this.head.until) return (void this.findHead(reading), false);
    const messages = reading.skipTo(offset, this.head.first);
    if (messages === 0) return true;
    reading.gap = this.report({ reason: 'retention', messages });
    reading.save();
    return true;
  }

  private async findHead(reading: Reading): Promise<void> {
    const { connector } = this.services;
    const until = this.feed.lastOffset;
    this.isProbing = true;
    try {
      const { message } = await probe(connector, this.rules.stream, 'first');
      if (reading === this.reading) this.head = { first: message?.offset ?? Infinity, until };
    } catch (error) {
      if (connector.pair) this.warnings.report(messageOf(error));
      if (!connector.isClosed) await sleep(DEFAULTS.closeGrace);
    }
    this.isProbing = false;
    this.pump();
  }

  private startOver(): void {
    void this.endSession();
    this.endTurn();
    this.beginTurn({ stream: this.rules.stream, next: 0, open: [], gap: this.report({ reason: 'recreated' }) });
  }

  private report(found: Pick<StreamGap, 'reason' | 'messages'>): StreamGap {
    const { connector, logger, telemetry } = this.services;
    const gap = { ...found, stream: this.rules.stream, time: new Date(connector.clock.now()).toISOString() };
    logger.error(describeGap(this.title, gap));
    telemetry.count(GAPS, this.settings.queue);
    return gap;
  }
}
