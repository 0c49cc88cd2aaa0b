import type { AroundHandler } from '../consuming/context.js';
import { notSent, type Composed } from '../message/compose.js';
import { gaveUp } from '../publishing/refusals.js';
import type { AttachedDatabase, CancelTarget, InboxOptions } from '../runtime/database.js';
import type { OutboxHealth } from '../runtime/health.js';
import { inTime } from '../util/in-time.js';
import type { Services } from '../runtime/services.js';
import { refuse } from '../util/checks.js';
import { systemClock } from '../util/clock.js';
import { formatDuration } from '../util/duration.js';
import { ConfigurationError, ConnectionError, PublishError, quote } from '../util/errors.js';
import { ThrottledLog } from '../util/logger.js';
import { SURVEY } from '../util/tuning/admin.js';
import { OUTBOX } from '../util/tuning/postgres.js';
import { ignore, settlesWithin } from '../util/waiting.js';
import { describeFailure, type Driver } from './driver.js';
import { Housekeeper } from './housekeeper.js';
import { inboxQueuesOf, type InboxQueues } from './inbox-queues.js';
import { InboxRecords } from './inbox-records.js';
import type { Inbox } from './inbox.js';
import { prepareTables } from './migration.js';
import { OutboxLease } from './outbox-lease.js';
import { OutboxRelay } from './outbox-relay.js';
import { OutboxStore } from './outbox-store.js';
import { ReadCommitted } from './read-committed.js';
import type { Tables } from './tables.js';

export interface Database {
  driver: Driver<unknown>;
  tables: Tables;
  mayMigrate: boolean;
  pollInterval: number;
  inbox: Inbox;
}

const TRANSACTION_ENDED =
  'the transaction of its @Inbox handler is over. To act outside that transaction, pass outbox: false.';
const DUPLICATES = { name: 'warren.inbox.duplicates', unit: '{message}', description: 'Dropped as already handled' };

/** One connection's outbox and inbox. */
export class AttachedPostgres implements AttachedDatabase {
  private readonly store: OutboxStore;
  private readonly lease: OutboxLease;
  private readonly relay: OutboxRelay;
  private readonly housekeeper: Housekeeper;
  private prepared?: Promise<void>;
  /** The relay starts once, and never after a stop. */
  private mayStart = true;

  constructor(
    private readonly database: Database,
    private readonly services: Services,
    private readonly connection: string,
  ) {
    const { driver, tables } = database;
    // Close the inbox only when the connection has closed. Until then, a handler that was rolled back but is still
    // running could publish, and the inbox must be able to recognize it.
    services.connector.events.on('status', (status) => status === 'closed' && database.inbox.close());
    const statements = new ReadCommitted(driver);
    const { virtualHosts } = services.connector.broker;
    const { namespace } = services.topology.names;
    this.store = new OutboxStore(driver, statements.run, tables, connection);
    this.lease = new OutboxLease(statements, tables, { connection, virtualHosts, namespace });
    this.housekeeper = new Housekeeper(services, driver, statements.run, tables, this.store);
    this.relay = new OutboxRelay(services, this.store, this.lease, this.housekeeper, database.pollInterval);
  }

  prepare(): Promise<void> {
    return (this.prepared ??= Promise.resolve(this.database.driver.library.checkVersion?.())
      .then(() => prepareTables(this.database, this.services.logger))
      .then(() => this.lease.claimOwnership())
      .catch((cause: unknown) => {
        if (cause instanceof ConfigurationError || cause instanceof ConnectionError) throw cause;
        const lead = `Cannot prepare the outbox tables in schema ${quote(this.database.tables.schema)}`;
        throw new ConnectionError(`${lead}: ${describeFailure(cause)}`, { cause });
      }));
  }

  startRelay(): void {
    if (!this.mayStart) return;
    this.mayStart = false;
    this.relay.start();
    this.housekeeper.repeater.start();
    this.registerMetrics();
  }

  async stopRelay(): Promise<void> {
    this.mayStart = false;
    await Promise.all([this.relay.stop(), settlesWithin(OUTBOX.closeTimeout, this.housekeeper.repeater.stop())]);
  }

  get isInHandler(): boolean {
    return this.database.inbox.isInHandler;
  }

  isInboxTransaction(transaction: object): boolean {
    return this.database.inbox.scopeOf(transaction) !== undefined;
  }

  publishIn(transaction: object, message: Composed, checked?: Promise<void>): Promise<void> {
    const scope = this.database.inbox.scopeOf(transaction);
    if (!scope && this.services.outbound.databases.some((other) => other.isInboxTransaction(transaction)))
      return this.writeInOtherAdapter(message, transaction, checked);
    if (!scope) return this.write(message, transaction, checked);
    if (!scope.isOpen) return Promise.reject(gaveUp(message, false, TRANSACTION_ENDED));
    return scope.track(this.write(message, transaction, checked));
  }

  async publishAlone(messages: readonly [Composed, ...Composed[]]): Promise<void> {
    const [first] = messages;
    const { signal, timeout } = first;
    let failure: Error | undefined;
    let isCommitting = false;
    const fail = (reason: string, cause?: unknown): Error => (failure = gaveUp(first, isCommitting, reason, cause));
    const committed = this.database.driver
      .transact(async (transaction) => {
        for (const message of messages) await this.write(message, transaction as object);
        // If the caller has already been told that nothing was sent, roll back.
        if (failure) throw failure;
        isCommitting = true;
      })
      .catch((cause: unknown) => {
        if (cause instanceof PublishError && cause.outcome === 'not-sent') throw cause;
        throw fail(`its transaction failed: ${describeFailure(cause)}`, cause);
      });
    await inTime(committed, {
      clock: this.services.connector.clock,
      timeout,
      signal,
      timedOut: () => fail(`it was not written within ${formatDuration(timeout)}.`),
      aborted: (reason) => fail('the call was aborted.', reason),
    });
  }

  async cancel(target: CancelTarget, transaction?: object): Promise<boolean> {
    const scope = transaction && this.database.inbox.scopeOf(transaction);
    if (scope && !scope.isOpen) refuse(`Nothing was cancelled: ${TRANSACTION_ENDED}`);
    if (transaction) this.checkTransaction(transaction);
    const cancelled = this.store.cancel(target, transaction);
    return scope ? scope.track(cancelled) : cancelled;
  }

  inbox(options: InboxOptions): AroundHandler {
    const { connector, logger, telemetry, topology } = this.services;
    const known = new Map<string, InboxQueues>();
    const host = {
      clock: connector.clock,
      warnings: new ThrottledLog(logger),
      records: new InboxRecords(this.database.driver, this.database.tables, this.connection),
      queuesOf(source: string): InboxQueues {
        let queues = known.get(source);
        if (!queues) known.set(source, (queues = inboxQueuesOf(source, topology.plan)));
        return queues;
      },
      countDuplicate: (queue: string) => telemetry.count(DUPLICATES, queue),
    };
    return (_context, next, job) => this.database.inbox.run(options, host, job, next);
  }

  async measureOutbox(): Promise<OutboxHealth> {
    const measured = inTime(this.store.measure(), {
      clock: systemClock,
      timeout: SURVEY.timeout,
      signal: undefined,
      timedOut: () => new Error(`the database did not answer within ${formatDuration(SURVEY.timeout)}.`),
      aborted: (reason) => new Error(String(reason)),
    });
    try {
      return this.housekeeper.healthOf(await measured);
    } catch (cause) {
      throw new ConnectionError(`The outbox cannot be read: ${describeFailure(cause)}`, { cause });
    }
  }

  private checkTransaction(candidate: object): void {
    const { library } = this.database.driver;
    if (!library.isTransaction(candidate)) refuse(`outbox is not an open transaction. Pass ${library.expected}.`);
  }

  /** Another adapter's transaction may be on another database, where this connection's relay would never find the row. */
  private async writeInOtherAdapter(message: Composed, transaction: object, checked?: Promise<void>): Promise<void> {
    try {
      this.checkTransaction(transaction);
      if (!(await this.lease.isOwnerIn((statement) => this.database.driver.query(statement, transaction))))
        throw new Error('The transaction belongs to another database. Pass outbox: true or false instead.');
    } catch (error) {
      throw notSent(message.routingKey, error);
    }
    return this.write(message, transaction, checked);
  }

  /** Issues the insert synchronously, so that it reaches the database before the caller's commit or rollback. */
  private async write(message: Composed, transaction: object, checked?: Promise<void>): Promise<void> {
    const { routingKey, delay, delayKey, signal } = message;
    try {
      this.checkTransaction(transaction);
    } catch (error) {
      throw notSent(routingKey, error);
    }
    if (signal?.aborted) throw gaveUp(message, false, 'the call was aborted.', signal.reason);
    // The clock counts whole milliseconds, so the call may have come at the very end of this one.
    const dueAt = this.services.connector.clock.now() + (delay && delay + 1);
    const entry = { message, dueAt, isDelayed: delay > 0 || delayKey !== undefined };
    const notWritten = (cause: unknown): never => {
      throw gaveUp(message, false, `its row could not be written: ${describeFailure(cause)}`, cause);
    };
    // A message that may still fail validation must not replace another, so its delay key is set after validation.
    const writeChecked = async (): Promise<void> => {
      const id = (await this.store.insert(entry, transaction, true).catch(notWritten))!;
      await checked?.catch(async (error: unknown) => {
        await this.store.undoInsert(entry, id, transaction).catch(ignore);
        throw error;
      });
      if (delayKey !== undefined) await this.store.assignKey(entry, id, delayKey, transaction).catch(notWritten);
    };
    const written = checked
      ? writeChecked()
      : this.store.insert({ ...entry, delayKey }, transaction, false).catch(notWritten);
    await this.inTime(message, written);
    this.relay.expect(entry.isDelayed ? dueAt : undefined);
  }

  private inTime(message: Composed, written: Promise<unknown>): Promise<unknown> {
    const { timeout, signal } = message;
    const failure = (reason: string, cause?: unknown): Error =>
      gaveUp(message, true, `${reason} Roll the transaction back.`, cause);
    return inTime(written, {
      clock: this.services.connector.clock,
      timeout,
      signal,
      timedOut: () => failure(`it was not checked and written within ${formatDuration(timeout)}.`),
      aborted: (reason) => failure('the call was aborted.', reason),
    });
  }

  private registerMetrics(): void {
    const { health, telemetry } = this.services;
    const { housekeeper, relay } = this;
    health.add(() => ({ problem: relay.problem, fields: { outbox: housekeeper.health } }));
    const attributes = { 'warren.connection': this.connection };
    const gauge = (name: string, unit: string, description: string, read: () => number): void =>
      telemetry.gauge({ name, unit, description, observe: (record) => record(read(), attributes) });
    gauge('warren.outbox.backlog', '{message}', 'Due and not yet sent', () => housekeeper.health.backlog);
    gauge('warren.outbox.age', 's', 'How long the oldest has been due', () => housekeeper.health.age / 1000);
    gauge('warren.outbox.stuck', '{message}', 'Could be neither sent nor parked', () => housekeeper.health.stuck);
  }
}
