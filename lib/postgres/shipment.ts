import { deathHeaders } from '../receiving/death-record.js';
import { queueAddress } from '../forwarding/republisher.js';
import { StoredMessage } from '../receiving/stored-message.js';
import { destinationOf } from '../message/compose.js';
import { summarize } from '../message/describe.js';
import { Header } from '../message/stored-format.js';
import type { Services } from '../runtime/services.js';
import { generatedQueue } from '../topology/plan/topology.js';
import { OUTBOX } from '../util/defaults.js';
import { messageOf, printable, PublishError, quote, TopologyError } from '../util/errors.js';
import type { ThrottledLog } from '../util/logger.js';
import { backoff, Condition } from '../util/waiting.js';
import { fromEnvelope, type OutboxMessage } from './envelope.js';
import type { OutboxRow, RowIdentity } from './outbox-store.js';
import { isNack, isUnroutable, type Refusals } from './refusals.js';

/** `done` is confirmed or parked. `stuck` could be neither. */
export type Fate = 'done' | 'stuck';

interface Parcel extends OutboxRow {
  /** The next one of its key. */
  next?: Parcel;
}

const sizeOf = ({ body, envelope }: OutboxRow): number => body.length + envelope.length;

/** The rows that a relay has read under one lease, on their way to the broker. Each key has one unconfirmed at a time. */
export class Shipment {
  /** Tokens, from the read until the row has left the table. */
  readonly inHand = new Set<string>();
  /** Of the rows that have no fate yet. */
  bytes = 0;
  /** How many wait to be tried again. */
  resting = 0;
  private readonly lastOfKey = new Map<string, Parcel>();
  private readonly controller = new AbortController();
  private readonly signal = this.controller.signal;
  private readonly state = new Condition();
  private parkingQueue?: Promise<void>;

  constructor(
    private readonly services: Services,
    private readonly refusals: Refusals,
    private readonly warnings: ThrottledLog,
    private readonly settled: (row: RowIdentity, fate: Fate) => void,
  ) {}

  get isAbandoned(): boolean {
    return this.signal.aborted;
  }

  add(rows: Parcel[]): void {
    for (const parcel of rows) {
      const { key } = parcel;
      this.inHand.add(parcel.token);
      this.bytes += sizeOf(parcel);
      const before = key === null ? undefined : this.lastOfKey.get(key);
      if (key !== null) this.lastOfKey.set(key, parcel);
      if (before) before.next = parcel;
      else void this.ship(parcel);
    }
  }

  /** Sends nothing more. The rows are still in the table, for whoever takes the lease next. */
  abandon(): void {
    this.controller.abort();
    this.state.changed();
  }

  private async ship(first: Parcel): Promise<void> {
    for (let parcel: Parcel | undefined = first; parcel && !this.isAbandoned; parcel = parcel.next) {
      let fate: Fate | undefined;
      try {
        fate = await this.deliver(parcel);
      } catch (error) {
        this.warnings.report(`An outbox message can be neither sent nor parked. ${printable(messageOf(error))}`);
        fate = 'stuck';
      }
      if (!fate) return;
      this.bytes -= sizeOf(parcel);
      if (parcel.key !== null && !parcel.next) this.lastOfKey.delete(parcel.key);
      this.settled({ id: parcel.id, token: parcel.token }, fate);
    }
  }

  private async deliver({ envelope, body }: Parcel): Promise<Fate | undefined> {
    const { publisher, connector } = this.services;
    const message = fromEnvelope(envelope, body);
    for (let failures = 1; !this.isAbandoned; failures++) {
      try {
        await publisher.send(message, { mandatory: message.mandatory, signal: this.signal });
        return 'done';
      } catch (error) {
        if (this.isAbandoned) break;
        if (this.refusals.isFinal(message, error) && (await this.park(message, error))) return 'done';
        this.warnings.report(`An outbox message will be tried again. ${printable(messageOf(error))}`);
      }
      this.resting++;
      await this.state.until(() => this.isAbandoned, backoff(failures + 3, OUTBOX.longestRest), connector.clock);
      this.resting--;
    }
    return undefined;
  }

  /** False if the parking queue is unavailable for now. Rejects if it will never take this message. */
  private async park(message: OutboxMessage, error: unknown): Promise<boolean> {
    const { republisher, publisher, connector, topology } = this.services;
    const { parked, outbox } = topology.names;
    const record = deathHeaders({
      reason: isUnroutable(error) ? 'unroutable' : isNack(error) ? 'maxlen' : 'rejected',
      queue: outbox,
      exchange: message.exchange,
      routingKey: message.routingKey,
      attempts: 0,
      time: new Date(connector.clock.now()),
      error: summarize(error),
    });
    record[Header.bcc] = message.properties.headers?.BCC;
    const stored = new StoredMessage(outbox, { ...message, tag: 0, redelivered: false });
    try {
      await (this.parkingQueue ??= topology.ensure({ queues: [generatedQueue(parked)] }).finally(() => {
        this.parkingQueue = undefined;
      }));
      const copy = republisher.copy(stored, queueAddress(parked), record);
      await publisher.send(copy, { mandatory: true, signal: this.signal });
    } catch (cause) {
      const isRefused = cause instanceof TopologyError || (cause instanceof PublishError && !isNack(cause));
      if (isRefused && !this.isAbandoned) throw cause;
      return false;
    }
    this.warnings.report(
      `An outbox message for ${destinationOf(message)} is parked in ${quote(parked)}. ${printable(messageOf(error))}`,
    );
    return true;
  }
}
