import type { BindingDefinition, BrokerConnection } from '../../broker/port.js';
import type { WireMessage } from '../../message/message.js';
import { holdsDecimal } from '../../message/stream-headers.js';
import type { GeneratedNames } from '../../message/stored-format.js';
import { systemClock, type Timer } from '../../util/clock.js';
import { DEFAULTS } from '../../util/defaults.js';
import type { TopologyError } from '../../util/errors.js';
import { ThrottledLog, type Log } from '../../util/logger.js';
import { realNow } from '../../util/real-time.js';
import { ignore, sleep } from '../../util/waiting.js';
import { partitionCountIn, partitionsOf } from '../plan/partitions.js';
import { Plan, type TopologyNeed } from '../plan/plan-topology.js';
import {
  exchangeId,
  idOf,
  isBinding,
  isGroupQueue,
  isQueue,
  isStream,
  itemsOf,
  queueId,
  type Item,
  type PlannedExchange,
  type PlannedQueue,
  type QueueOrExchange,
  type Topology,
} from '../plan/topology.js';
import { Declarer, type TopologyMode } from './declarer.js';
import {
  pendingDeclarationFor,
  decimalHeaderError,
  feedsExclusiveQueue,
  unplannedPartitionsError,
  streamOperationError,
  notAStream,
  consumeError,
  routeError,
  outageError,
} from './checks.js';
import { Pass, type PassHooks, type PassOptions } from './pass.js';
import { Probes } from './probes.js';
import { Progress } from './progress.js';
import { YoungQueues } from './young-queues.js';

/** Holds the application's topology plan, and keeps the broker in line with it across reconnections. */
export class Reconciler {
  readonly planned: Plan;
  /** The queues that the broker may not have saved yet, as the latest connection sees them. */
  youngQueues = new YoungQueues(this);
  private progress: Progress;
  /** The ids that have never been declared. A refusal of one rejects `update`; any other is logged and tried again. */
  private readonly neverDeclared = new Set<string>();
  /** What exists in place of a planned queue or exchange, by id. */
  private readonly foundQueues = new Map<string, PlannedQueue>();
  private readonly foundExchanges = new Map<string, PlannedExchange>();
  /** The topology that was created on first use, by the key that was passed to `use`. */
  private readonly onDemand = new Map<string, { ids: string[]; declaredAt: number }>();
  private readonly creating = new Map<string, Promise<void>>();
  /** The ids that even `none` checks, because messages depend on them. */
  private readonly checked = new Set<string>();
  private readonly probes = new Probes(() => this.progress.newDeclarer());
  private readonly hooks: PassHooks;
  private lastTask: Promise<unknown> = Promise.resolve();
  private retry?: Timer;
  private nextRepair?: Promise<void>;

  constructor(
    readonly mode: TopologyMode,
    readonly names: GeneratedNames,
    logger: Log,
  ) {
    const warnings = new ThrottledLog(logger);
    this.planned = new Plan(names, (id) => this.changed(id));
    this.progress = new Progress(this.planned.index);
    this.hooks = {
      declare: (item, declarer) => this.declare(item, declarer),
      resume: () => this.restore(),
      refused: ({ message }) => {
        warnings.report(message);
        this.restoreLater();
      },
    };
  }

  /**
   * The whole plan as plain data. It is rebuilt after each change, so prefer `queue` and `exchange` for single items.
   */
  get plan(): Topology {
    return this.planned.index.snapshot();
  }

  /**
   * Adds to the plan; `update` then declares the additions. If they are invalid or conflict, it throws a
   * `ConfigurationError` and changes nothing.
   */
  add(needs: readonly TopologyNeed[]): void {
    this.planned.add(needs);
  }

  remove(needs: readonly TopologyNeed[]): void {
    this.planned.remove(needs);
  }

  /** The queue as it was found on the broker, or else as it is planned. `exchange` does the same for exchanges. */
  queue(name: string): PlannedQueue | undefined {
    return this.foundQueues.get(queueId(name)) ?? this.planned.queue(name);
  }

  exchange(name: string): PlannedExchange | undefined {
    return this.foundExchanges.get(exchangeId(name)) ?? this.planned.exchange(name);
  }

  bindingsTo(queue: string): BindingDefinition[] {
    return this.planned.bindingsTo(queue);
  }

  /** The broker queues behind a name: its partitions, or else the queue itself. */
  sourcesOf(queue: string): string[] {
    const count = this.planned.queue(queue)?.partitions;
    return count ? partitionsOf(queue, count) : [queue];
  }

  /** Like `isGroup` and `findExchange`, this asks the broker if the name is not in the plan. */
  async findPartitions(queue: string): Promise<number | undefined> {
    return partitionCountIn((await this.findQueue(queue))?.arguments['x-delivery-limit']);
  }

  async isGroup(queue: string): Promise<boolean> {
    return isGroupQueue(await this.findQueue(queue));
  }

  /** Rejects if the queue is a stream, where a `get`, a purge or a requeue would close the connection. `action` completes "Cannot …". */
  async refuseStream(queue: string, action: string): Promise<void> {
    // Only a declaration proves the type, and the other modes may not have made one.
    const known = this.mode === 'declare' ? this.queue(queue) : undefined;
    if (known ? isStream(known) : await this.probes.isStream(queue)) throw streamOperationError(action, queue);
  }

  async findExchange(name: string): Promise<PlannedExchange | undefined> {
    return this.exchange(name) ?? this.probes.exchange(name);
  }

  /** At start-up any problem is an error. Later, one bad queue must not keep the others from recovering. */
  attach(connection: BrokerConnection, isStartup: boolean): Promise<void> {
    const progress = (this.progress = new Progress(this.planned.index, connection));
    // No consumer holds a channel yet, so there are some to spare.
    const channels = DEFAULTS.topologyChannels;
    const declaring = this.serialize(async () => {
      if (isStartup) await this.require([...this.planned.index.ids()], channels, progress);
      await this.pass({ channels }, progress);
    });
    this.youngQueues.end();
    // With `none`, the user vouches for the topology.
    this.youngQueues = new YoungQueues(this, this.mode === 'none' ? undefined : connection);
    this.youngQueues.opened(declaring);
    return declaring;
  }

  detach(): void {
    this.progress = new Progress(this.planned.index);
    this.youngQueues.end();
    this.retry?.cancel();
  }

  /** Declares what is new in these needs, or in the whole plan, and rejects if the broker refuses. */
  update(needs?: readonly TopologyNeed[]): Promise<void> {
    const newIds = (): string[] =>
      needs?.flatMap((need) => this.planned.idsOf(need)).filter((id) => this.neverDeclared.has(id)) ?? [
        ...this.neverDeclared,
      ];
    return this.whenNotStalled(
      () => newIds().map((id) => this.planned.index.get(id)!),
      () => this.require(newIds()),
    );
  }

  /** Whether what `use` made under this key is in place, as far as is known. */
  has(key: string): boolean {
    const onDemand = this.onDemand.get(key);
    return onDemand !== undefined && this.areInPlace(onDemand.ids);
  }

  private areInPlace(ids: readonly string[]): boolean {
    const { brokenRoutes, unconfirmed } = this.progress;
    if (brokenRoutes.size + unconfirmed.size === 0) return true;
    return !ids.some((id) => brokenRoutes.has(id) || unconfirmed.has(id));
  }

  /**
   * Declares topology on first use, and from then on maintains it with the rest of the plan. Returns `undefined` if it
   * is already in place.
   */
  use(key: string, describe: () => Partial<Topology>): Promise<void> | undefined {
    const onDemand = this.onDemand.get(key);
    if (!onDemand || !this.areInPlace(onDemand.ids)) return this.createOnDemand(key, describe);
    // Nothing announces that a queue with no consumer was deleted.
    if (realNow() - onDemand.declaredAt > DEFAULTS.topologyRefresh) {
      onDemand.declaredAt = realNow();
      void this.restore(() => this.progress.repeat(onDemand.ids));
    }
    return undefined;
  }

  /** Like `use`, but always asks the broker, even if the topology is believed to be in place. */
  ensure(part: Partial<Topology>): Promise<void> {
    return this.createOnDemand(itemsOf(part).map(idOf).join('\n'), () => part);
  }

  /**
   * Declares everything again, after a sign that something was deleted. Callers share one pass. Never rejects.
   * Name the `queue` if the sign points to one: another instance may restore it first, and it would then look old.
   */
  repair(queue?: string): Promise<void> {
    const repairing = this.declareAgain();
    if (queue !== undefined) this.youngQueues.add(queue, repairing);
    return repairing;
  }

  consumeError(queue: string): TopologyError | undefined {
    return consumeError(this, queue);
  }

  outageError(queue: string): TopologyError | undefined {
    return outageError(this, this.progress, queue);
  }

  pendingDeclarationFor(message: WireMessage): Promise<void> | undefined {
    return this.progress.unconfirmed.size === 0 ? undefined : pendingDeclarationFor(this, this.progress, message);
  }

  routeError(message: WireMessage): TopologyError | undefined {
    const error = holdsDecimal(message.properties.headers) && decimalHeaderError(this, message);
    if (error) return error;
    return this.progress.brokenRoutes.size === 0 ? undefined : routeError(this, this.progress, message);
  }

  /** Lists the differences between the broker and `topology`. Changes nothing. */
  compare({ exchanges, queues }: Topology, connection: BrokerConnection): Promise<TopologyError[]> {
    const declarer = new Declarer(connection);
    const items = [...exchanges, ...queues.filter(({ exclusive }) => !exclusive)];
    return declarer.audit(items).finally(() => declarer.close());
  }

  private async findQueue(name: string): Promise<PlannedQueue | undefined> {
    return this.queue(name) ?? this.probes.queue(name, this.names);
  }

  private changed(id: string): void {
    if (this.planned.index.get(id)) {
      this.neverDeclared.add(id);
      this.progress.due.add(id);
      return;
    }
    for (const known of [this.neverDeclared, this.foundQueues, this.foundExchanges, this.checked]) known.delete(id);
    this.progress.forget(id);
    this.youngQueues.forget(id);
  }

  private async declare(item: Item, declarer: Declarer): Promise<void> {
    const id = idOf(item);
    // No operator can make or bind an exclusive queue for us.
    if (isBinding(item)) {
      const error = item.destinationType === 'queue' && unplannedPartitionsError(this, item.destination);
      if (error) throw error;
      if (this.mode === 'declare' || feedsExclusiveQueue(this, item))
        await declarer.bind(item, this.foundExchanges.get(exchangeId(item.source)));
    } else if (isQueue(item) && item.isExternal) {
      if (this.mode !== 'none' && (await declarer.isStream(item.name)) === false) throw notAStream(item.name);
    } else {
      const mode = this.mode === 'none' && this.checked.has(id) ? 'verify' : this.mode;
      const ensure = (): Promise<QueueOrExchange> =>
        declarer.ensure(item, isQueue(item) && item.exclusive ? 'declare' : mode);
      const existing = await (isQueue(item) ? this.youngQueues.declare(item, declarer, ensure) : ensure());
      if (existing === item || !this.planned.index.get(id))
        (isQueue(item) ? this.foundQueues : this.foundExchanges).delete(id);
      else if (isQueue(existing)) this.foundQueues.set(id, existing);
      else this.foundExchanges.set(id, existing);
    }
    if (!this.progress.due.has(id)) this.neverDeclared.delete(id);
  }

  private async declareAgain(): Promise<void> {
    const pause = this.progress.connection?.repairPause;
    if (pause) await sleep(pause);
    return (this.nextRepair ??= this.restore(() => {
      this.nextRepair = undefined;
      this.progress.repeat(this.planned.index.ids());
    }));
  }

  private createOnDemand(key: string, describe: () => Partial<Topology>): Promise<void> {
    const inProgress = this.creating.get(key);
    if (inProgress) return inProgress;
    const need = { origin: key, generated: describe() };
    const items = itemsOf(need.generated);
    const ids = items.map(idOf);
    const creating = this.whenNotStalled(
      () => items,
      async () => {
        if (!this.onDemand.has(key)) this.add([need]);
        for (const id of ids) this.checked.add(id);
        await this.require(ids).catch((error: unknown) => {
          this.remove([need]);
          throw error;
        });
        this.onDemand.set(key, { ids, declaredAt: realNow() });
      },
    ).finally(() => this.creating.delete(key));
    this.creating.set(key, creating);
    return creating;
  }

  /**
   * Runs `task` through `serialize` once none of `items` is stalled. It waits outside `serialize`, so that repairs can
   * run meanwhile.
   */
  private async whenNotStalled(items: () => Item[], task: () => Promise<void>): Promise<void> {
    let stall: Promise<void> | undefined;
    do {
      await stall;
      await this.serialize(async () => {
        stall = items()
          .map((item) => this.progress.stallOf(item))
          .find(Boolean);
        if (!stall) await task();
      });
    } while (stall);
  }

  private async require(required: string[], channels?: number, progress = this.progress): Promise<void> {
    await this.pass({ required, channels }, progress);
    // Items that an outage delayed are retried in the background, so callers no longer wait for them.
    if (progress.stalled.size + progress.refused.size > 0) for (const id of required) this.neverDeclared.delete(id);
  }

  private pass(options: PassOptions, progress = this.progress): Promise<void> {
    return new Pass(this.planned.index, progress, this.hooks, options).run();
  }

  private serialize(task: () => Promise<void>): Promise<void> {
    const result = this.lastTask.then(task);
    this.lastTask = result.catch(ignore);
    return result;
  }

  /**
   * Runs a pass, and schedules another if it fails. That can happen on a live connection, for example when no channel
   * is free.
   */
  private restore(before?: () => void): Promise<void> {
    return this.serialize(() => {
      before?.();
      return this.pass({});
    }).catch(() => this.restoreLater());
  }

  /** Retries the refused items later. A consumer whose binding is missing would look healthy but receive nothing. */
  private restoreLater(): void {
    if (!this.progress.connection) return;
    this.retry ??= systemClock.setTimer(DEFAULTS.topologyRetry, () => {
      this.retry = undefined;
      void this.restore(() => this.progress.repeat(this.progress.refused.keys()));
    });
  }
}
