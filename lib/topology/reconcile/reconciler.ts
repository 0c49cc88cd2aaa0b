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
  type Topology,
} from '../plan/topology.js';
import { Declarer, type TopologyMode } from './declarer.js';
import {
  awaitedBy,
  decimalObstacle,
  feedsExclusiveQueue,
  hiddenPartitions,
  notForStreams,
  consumeError,
  routeError,
  outageOf,
} from './obstacles.js';
import { Pass, type PassHooks, type PassTerms } from './pass.js';
import { Probes } from './probes.js';
import { Progress } from './progress.js';
import { YoungQueues } from './young-queues.js';

/** The one owner of an application's topology: holds its plan, and keeps the broker in line with it across connections. */
export class Reconciler {
  readonly planned: Plan;
  /** Those of the latest connection. */
  youngQueues = new YoungQueues(this);
  private progress: Progress;
  /** The ids that have never been declared. A refusal of one rejects `update`; any other is logged and tried again. */
  private readonly unproven = new Set<string>();
  /** What exists in place of a planned queue or exchange, by id. */
  private readonly found = new Map<string, Item>();
  /** What was made on first use, by its user's key. */
  private readonly kept = new Map<string, { ids: string[]; declaredAt: number }>();
  private readonly making = new Map<string, Promise<void>>();
  /** The ids that even `none` checks, because messages depend on them. */
  private readonly checked = new Set<string>();
  private readonly probes = new Probes(() => this.progress.newDeclarer());
  private readonly hooks: PassHooks;
  private turn: Promise<unknown> = Promise.resolve();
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
      resume: () => this.restoreInTurn(),
      refused: ({ message }) => {
        warnings.report(message);
        this.restoreLater();
      },
    };
  }

  /** All of it, as plain data. It is built anew after each change, so prefer the look-ups. */
  get plan(): Topology {
    return this.planned.index.snapshot();
  }

  /** Throws a `ConfigurationError`, and changes nothing, if they do not fit. `update` declares them. */
  add(needs: readonly TopologyNeed[]): void {
    this.planned.add(needs);
  }

  remove(needs: readonly TopologyNeed[]): void {
    this.planned.remove(needs);
  }

  /** This and `exchange` give what was found on the broker, or else what is planned. */
  queue(name: string): PlannedQueue | undefined {
    return (this.found.get(queueId(name)) as PlannedQueue | undefined) ?? this.planned.queue(name);
  }

  exchange(name: string): PlannedExchange | undefined {
    return (this.found.get(exchangeId(name)) as PlannedExchange | undefined) ?? this.planned.exchange(name);
  }

  bindingsTo(queue: string): BindingDefinition[] {
    return this.planned.bindingsTo(queue);
  }

  /** The queues that hold the messages of this one name. */
  sourcesOf(queue: string): string[] {
    const count = this.planned.queue(queue)?.partitions;
    return count ? partitionsOf(queue, count) : [queue];
  }

  /** This and the next two ask the broker about what is not in the plan. */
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
    if (known ? isStream(known) : await this.probes.isStream(queue)) throw notForStreams(action, queue);
  }

  async findExchange(name: string): Promise<PlannedExchange | undefined> {
    return this.exchange(name) ?? this.probes.exchange(name);
  }

  /** At start-up any problem is an error. Later, one bad queue must not keep the others from recovering. */
  attach(connection: BrokerConnection, isStartup: boolean): Promise<void> {
    const progress = (this.progress = new Progress(this.planned.index, connection));
    // No consumer holds a channel yet, so there are some to spare.
    const channels = DEFAULTS.topologyChannels;
    const declaring = this.inTurn(async () => {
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
      needs?.flatMap((need) => this.planned.idsOf(need)).filter((id) => this.unproven.has(id)) ?? [...this.unproven];
    return this.pastStalls(
      () => newIds().map((id) => this.planned.index.get(id)!),
      () => this.require(newIds()),
    );
  }

  /** Whether what `use` made under this key is in place, as far as is known. */
  has(key: string): boolean {
    const { deadEnds, doubts } = this.progress;
    const ids = this.kept.get(key)?.ids;
    if (!ids || deadEnds.size + doubts.size === 0) return ids !== undefined;
    return !ids.some((id) => deadEnds.has(id) || doubts.has(id));
  }

  /** Makes something on first use, and keeps it like the rest of the plan. Returns nothing once it is in place. */
  use(key: string, describe: () => Partial<Topology>): Promise<void> | undefined {
    if (!this.has(key)) return this.make(key, describe);
    const kept = this.kept.get(key)!;
    // Nothing announces that a queue with no consumer was deleted.
    if (realNow() - kept.declaredAt > DEFAULTS.topologyRefresh) {
      kept.declaredAt = realNow();
      void this.restoreInTurn(() => this.progress.repeat(kept.ids));
    }
    return undefined;
  }

  /** As `use`, but it asks the broker now, whatever is known. */
  ensure(part: Partial<Topology>): Promise<void> {
    return this.make(itemsOf(part).map(idOf).join('\n'), () => part);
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

  outageOf(queue: string): TopologyError | undefined {
    return outageOf(this, this.progress, queue);
  }

  awaitedBy(message: WireMessage): Promise<void> | undefined {
    return this.progress.doubts.size === 0 ? undefined : awaitedBy(this, this.progress, message);
  }

  routeError(message: WireMessage): TopologyError | undefined {
    const unfit = holdsDecimal(message.properties.headers) && decimalObstacle(this, message);
    if (unfit) return unfit;
    return this.progress.deadEnds.size === 0 ? undefined : routeError(this, this.progress, message);
  }

  /** Every way in which the broker falls short of `topology`. Changes nothing. */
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
      this.unproven.add(id);
      this.progress.due.add(id);
      return;
    }
    for (const known of [this.unproven, this.found, this.checked]) known.delete(id);
    this.progress.forget(id);
    this.youngQueues.forget(id);
  }

  private async declare(item: Item, declarer: Declarer): Promise<void> {
    const id = idOf(item);
    // No operator can make or bind an exclusive queue for us.
    if (isBinding(item)) {
      const unfit = item.destinationType === 'queue' && hiddenPartitions(this, item.destination);
      if (unfit) throw unfit;
      if (this.mode === 'declare' || feedsExclusiveQueue(this, item))
        await declarer.bind(item, this.found.get(exchangeId(item.source)) as PlannedExchange | undefined);
    } else {
      const mode = this.mode === 'none' && this.checked.has(id) ? 'verify' : this.mode;
      const ensure = (): Promise<Item> => declarer.ensure(item, isQueue(item) && item.exclusive ? 'declare' : mode);
      const existing = await (isQueue(item) ? this.youngQueues.declare(item, declarer, ensure) : ensure());
      if (existing === item || !this.planned.index.get(id)) this.found.delete(id);
      else this.found.set(id, existing);
    }
    if (!this.progress.due.has(id)) this.unproven.delete(id);
  }

  private async declareAgain(): Promise<void> {
    const pause = this.progress.connection?.repairPause;
    if (pause) await sleep(pause);
    return (this.nextRepair ??= this.restoreInTurn(() => {
      this.nextRepair = undefined;
      this.progress.repeat(this.planned.index.ids());
    }));
  }

  private make(key: string, describe: () => Partial<Topology>): Promise<void> {
    const under = this.making.get(key);
    if (under) return under;
    const need = { origin: key, generated: describe() };
    const items = itemsOf(need.generated);
    const ids = items.map(idOf);
    const making = this.pastStalls(
      () => items,
      async () => {
        if (!this.kept.has(key)) this.add([need]);
        for (const id of ids) this.checked.add(id);
        await this.require(ids).catch((error: unknown) => {
          this.remove([need]);
          throw error;
        });
        this.kept.set(key, { ids, declaredAt: realNow() });
      },
    ).finally(() => this.making.delete(key));
    this.making.set(key, making);
    return making;
  }

  /** Runs `task` in turn once none of `items` is stalled. It waits for that outside the turn, so that repairs go on. */
  private async pastStalls(items: () => Item[], task: () => Promise<void>): Promise<void> {
    let stall: Promise<void> | undefined;
    do {
      await stall;
      await this.inTurn(async () => {
        stall = items()
          .map((item) => this.progress.stallOf(item))
          .find(Boolean);
        if (!stall) await task();
      });
    } while (stall);
  }

  private async require(required: string[], channels?: number, progress = this.progress): Promise<void> {
    await this.pass({ required, channels }, progress);
    // What an outage held up is tried again like any other, with nobody waiting.
    if (progress.stalled.size + progress.refused.size > 0) for (const id of required) this.unproven.delete(id);
  }

  private pass(terms: PassTerms, progress = this.progress): Promise<void> {
    return new Pass(this.planned.index, progress, this.hooks, terms).run();
  }

  private inTurn(task: () => Promise<void>): Promise<void> {
    const result = this.turn.then(task);
    this.turn = result.catch(ignore);
    return result;
  }

  /** A pass can break off on a live connection, as when it has no channel to spare. */
  private restoreInTurn(before?: () => void): Promise<void> {
    return this.inTurn(() => {
      before?.();
      return this.pass({});
    }).catch(() => this.restoreLater());
  }

  /** A consumer whose binding is missing would look healthy and hear nothing. */
  private restoreLater(): void {
    if (!this.progress.connection) return;
    this.retry ??= systemClock.setTimer(DEFAULTS.topologyRetry, () => {
      this.retry = undefined;
      void this.restoreInTurn(() => this.progress.repeat(this.progress.refused.keys()));
    });
  }
}
