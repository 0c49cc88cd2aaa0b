import { DeadLetterer, type Death } from '../forwarding/dead-letterer.js';
import { forward } from '../forwarding/forward.js';
import type { Services } from '../runtime/services.js';
import { OUTBOX } from '../util/defaults.js';
import { messageOf, printable, PublishError, TopologyError } from '../util/errors.js';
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
  private readonly deadLetterer: DeadLetterer;

  constructor(
    private readonly services: Services,
    private readonly refusals: Refusals,
    private readonly warnings: ThrottledLog,
    private readonly settled: (row: RowIdentity, fate: Fate) => void,
  ) {
    this.deadLetterer = new DeadLetterer(services);
  }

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
      try {
        await this.deliver(parcel);
      } catch (error) {
        this.warnings.report(`An outbox message can be neither sent nor parked. ${printable(messageOf(error))}`);
        this.settle(parcel, 'stuck');
      }
    }
  }

  private settle(parcel: Parcel, fate: Fate): void {
    this.bytes -= sizeOf(parcel);
    if (parcel.key !== null && !parcel.next) this.lastOfKey.delete(parcel.key);
    this.settled({ id: parcel.id, token: parcel.token }, fate);
  }

  private deliver(parcel: Parcel): Promise<boolean> {
    const { publisher, connector } = this.services;
    const message = fromEnvelope(parcel.envelope, parcel.body);
    const acknowledge = (): void => this.settle(parcel, 'done');
    return forward({
      isWanted: () => !this.isAbandoned,
      send: () => publisher.send(message, { mandatory: message.mandatory, signal: this.signal }),
      acknowledge,
      recover: async (error, failures) => {
        if (this.refusals.isFinal(message, error) && (await this.park(message, error))) {
          acknowledge();
          return false;
        }
        this.warnings.report(`An outbox message will be tried again. ${printable(messageOf(error))}`);
        this.resting++;
        await this.state.until(() => this.isAbandoned, backoff(failures + 4, OUTBOX.longestRest), connector.clock);
        this.resting--;
        return true;
      },
    });
  }

  /** False if the parking queue is unavailable for now. Rejects if it will never take this message. */
  private async park(message: OutboxMessage, error: unknown): Promise<boolean> {
    const { exchange, routingKey } = message;
    const reason = isUnroutable(error) ? 'unroutable' : isNack(error) ? 'maxlen' : 'rejected';
    const death: Death = {
      reason,
      queue: this.services.topology.names.outbox,
      exchange,
      routingKey,
      attempts: 0,
      error,
    };
    try {
      await this.deadLetterer.parkUndelivered('outbox', message, death, { mandatory: true, signal: this.signal });
      return true;
    } catch (cause) {
      const isRefused = cause instanceof TopologyError || (cause instanceof PublishError && !isNack(cause));
      if (isRefused && !this.isAbandoned) throw cause;
      return false;
    }
  }
}
