import { DeadLetterer, type Death } from '../forwarding/dead-letterer.js';
import { forward } from '../forwarding/forward.js';
import type { Services } from '../runtime/services.js';
import { messageOf, printable, PublishError, TopologyError } from '../util/errors.js';
import type { ThrottledLog } from '../util/logger.js';
import { OUTBOX } from '../util/tuning/postgres.js';
import { backoff, Condition } from '../util/waiting.js';
import { fromEnvelope, type OutboxMessage } from './envelope.js';
import type { OutboxRow, RowIdentity } from './outbox-store.js';
import { isNack, isUnroutable, type PublishFailures } from './publish-failures.js';

/** `done`: the broker confirmed the message, or it was parked. `stuck`: it could be neither sent nor parked. */
export type RowOutcome = 'done' | 'stuck';

interface PendingRow extends OutboxRow {
  /** The next row with the same partition key. */
  next?: PendingRow;
}

const sizeOf = ({ body, envelope }: OutboxRow): number => body.length + envelope.length;

/**
 * Publishes the rows that the relay has read under one lease. To keep their order, only one row of each partition key
 * is unconfirmed at a time.
 */
export class RowSender {
  /** The tokens of the rows that have been read and are still in the outbox table. */
  readonly inFlight = new Set<string>();
  /** The total size of the rows that have no outcome yet. */
  bytes = 0;
  /** How many rows are waiting for a retry. */
  awaitingRetry = 0;
  private readonly lastOfKey = new Map<string, PendingRow>();
  private readonly controller = new AbortController();
  private readonly signal = this.controller.signal;
  private readonly state = new Condition();
  private readonly deadLetterer: DeadLetterer;

  constructor(
    private readonly services: Services,
    private readonly publishFailures: PublishFailures,
    private readonly warnings: ThrottledLog,
    private readonly settled: (row: RowIdentity, outcome: RowOutcome) => void,
  ) {
    this.deadLetterer = new DeadLetterer(services);
  }

  get isAbandoned(): boolean {
    return this.signal.aborted;
  }

  add(rows: PendingRow[]): void {
    for (const row of rows) {
      const { key } = row;
      this.inFlight.add(row.token);
      this.bytes += sizeOf(row);
      const before = key === null ? undefined : this.lastOfKey.get(key);
      if (key !== null) this.lastOfKey.set(key, row);
      if (before) before.next = row;
      else void this.sendInOrder(row);
    }
  }

  /** Sends nothing more. The rows are still in the table, for whoever takes the lease next. */
  abandon(): void {
    this.controller.abort();
    this.state.changed();
  }

  private async sendInOrder(first: PendingRow): Promise<void> {
    for (let row: PendingRow | undefined = first; row && !this.isAbandoned; row = row.next) {
      try {
        await this.deliver(row);
      } catch (error) {
        this.warnings.report(`An outbox message can be neither sent nor parked. ${printable(messageOf(error))}`);
        this.settle(row, 'stuck');
      }
    }
  }

  private settle(row: PendingRow, outcome: RowOutcome): void {
    this.bytes -= sizeOf(row);
    if (row.key !== null && !row.next) this.lastOfKey.delete(row.key);
    this.settled({ id: row.id, token: row.token }, outcome);
  }

  private deliver(row: PendingRow): Promise<boolean> {
    const { publisher, connector } = this.services;
    const message = fromEnvelope(row.envelope, row.body);
    const acknowledge = (): void => this.settle(row, 'done');
    return forward({
      isWanted: () => !this.isAbandoned,
      send: () => publisher.send(message, { mandatory: message.mandatory, signal: this.signal }),
      acknowledge,
      recover: async (error, failures) => {
        if (this.publishFailures.isFinal(message, error) && (await this.park(message, error))) {
          acknowledge();
          return false;
        }
        this.warnings.report(`An outbox message will be tried again. ${printable(messageOf(error))}`);
        this.awaitingRetry++;
        await this.state.until(
          () => this.isAbandoned,
          backoff(failures + 4, OUTBOX.maxPublishBackoff),
          connector.clock,
        );
        this.awaitingRetry--;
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
