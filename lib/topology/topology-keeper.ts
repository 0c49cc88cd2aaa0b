import type { BrokerConnection } from '../broker/port.js';
import { systemClock, type Timer } from '../core/clock.js';
import { ConnectionError, TopologyError } from '../core/errors.js';
import { ThrottledLog, type Log } from '../core/logger.js';
import type { GeneratedNames } from '../core/stored-format.js';
import { ignore } from '../core/waiting.js';
import { Declarer, type TopologyMode } from './declarer.js';
import { planTopology, type TopologyNeed } from './plan-topology.js';
import { mergeTopologies, type PlannedExchange, type PlannedQueue, type Topology } from './topology.js';

const RETRY_AFTER = 5000;

const rethrow = (error: unknown): never => {
  throw error;
};

/** Holds an application's plan, and keeps the broker in line with it across connections. */
export class TopologyKeeper {
  plan: Topology = mergeTopologies();
  private readonly needs = new Set<TopologyNeed>();
  private connection?: BrokerConnection;
  /** The parts of the plan that the current connection has seen to, as JSON. */
  private readonly applied = new Set<string>();
  /** What was found in place of a planned queue or exchange. */
  private readonly found = { queues: new Map<string, PlannedQueue>(), exchanges: new Map<string, PlannedExchange>() };
  private readonly warnings: ThrottledLog;
  private turn: Promise<unknown> = Promise.resolve();
  private retry?: Timer;
  private nextRepair?: Promise<void>;

  constructor(
    readonly mode: TopologyMode,
    readonly names: GeneratedNames,
    logger: Log,
  ) {
    this.warnings = new ThrottledLog(logger);
  }

  /** The plan as it would be with these needs. Throws a `ConfigurationError` if they do not fit. */
  planWith(needs: readonly TopologyNeed[]): Topology {
    return planTopology([...this.needs, ...needs], this.names);
  }

  add(needs: readonly TopologyNeed[]): void {
    this.plan = this.planWith(needs);
    for (const need of needs) this.needs.add(need);
  }

  remove(needs: readonly TopologyNeed[]): void {
    for (const need of needs) this.needs.delete(need);
    this.plan = this.planWith([]);
    const { exchanges, queues, bindings } = this.plan;
    const kept = new Set([...exchanges, ...queues, ...bindings].map((item) => JSON.stringify(item)));
    for (const key of this.applied) if (!kept.has(key)) this.applied.delete(key);
  }

  queue(name: string): PlannedQueue | undefined {
    return this.found.queues.get(name) ?? this.plan.queues.find((queue) => queue.name === name);
  }

  exchange(name: string): PlannedExchange | undefined {
    return this.found.exchanges.get(name) ?? this.plan.exchanges.find((exchange) => exchange.name === name);
  }

  /** At start-up any problem is an error. Later, one bad queue must not keep the others from recovering. */
  attach(connection: BrokerConnection, isStartup: boolean): Promise<void> {
    this.connection = connection;
    return this.inTurn(() => this.applyAll(isStartup ? rethrow : this.warn));
  }

  detach(): void {
    this.connection = undefined;
    this.retry?.cancel();
  }

  /** Applies what was added since the connection opened. */
  update(): Promise<void> {
    return this.inTurn(() => this.apply(this.plan, rethrow, this.applied));
  }

  /** Declares everything again, after a sign that something was deleted. Callers share one pass. Never rejects. */
  repair(): Promise<void> {
    return (this.nextRepair ??= this.inTurn(() => {
      this.nextRepair = undefined;
      return this.applyAll(this.warn);
    }).catch(ignore));
  }

  /** Applies something that is made on first use, outside the plan. Even `none` checks it: a message is about to depend on it. */
  ensure(part: Partial<Topology>): Promise<void> {
    return this.apply(mergeTopologies(part), rethrow, new Set(), this.mode === 'none' ? 'verify' : this.mode);
  }

  /** Every way in which the broker falls short of `topology`. Changes nothing. */
  async compare(topology: Topology, connection: BrokerConnection): Promise<TopologyError[]> {
    const problems: TopologyError[] = [];
    const declarer = new Declarer(connection, 'verify');
    for (const item of [...topology.exchanges, ...topology.queues.filter((queue) => !queue.exclusive)]) {
      await declarer
        .audit(item)
        .catch((error: unknown) => (error instanceof TopologyError ? problems.push(error) : rethrow(error)));
    }
    await declarer.close();
    return problems;
  }

  /** What failed is tried again: a consumer whose binding is missing would look healthy and hear nothing. */
  private readonly warn = (problem: TopologyError): void => {
    this.warnings.report(problem.message);
    this.retry?.cancel();
    if (this.connection)
      this.retry = systemClock.setTimer(
        RETRY_AFTER,
        () => void this.inTurn(() => this.apply(this.plan, this.warn, this.applied)).catch(ignore),
      );
  };

  private inTurn(task: () => Promise<void>): Promise<void> {
    const result = this.turn.then(task);
    this.turn = result.catch(ignore);
    return result;
  }

  private applyAll(report: (problem: TopologyError) => void): Promise<void> {
    this.applied.clear();
    return this.apply(this.plan, report, this.applied);
  }

  private async apply(
    topology: Topology,
    report: (problem: TopologyError) => void,
    applied: Set<string>,
    mode = this.mode,
  ): Promise<void> {
    if (!this.connection) throw new ConnectionError('There is no connection to declare the topology on.');
    const declarer = new Declarer(this.connection, mode);
    const each = async <Item>(items: Item[], step: (item: Item) => Promise<void>): Promise<void> => {
      for (const item of items) {
        const key = JSON.stringify(item);
        if (applied.has(key)) continue;
        await step(item).then(
          () => applied.add(key),
          (error: unknown) => (error instanceof TopologyError ? report(error) : rethrow(error)),
        );
      }
    };
    const ensureIn =
      <Item extends PlannedQueue | PlannedExchange>(found: Map<string, Item>) =>
      async (item: Item): Promise<void> => {
        const existing = await declarer.ensure(item);
        if (existing === item) found.delete(item.name);
        else found.set(item.name, existing);
      };
    const exclusive = new Set(topology.queues.filter((queue) => queue.exclusive).map(({ name }) => name));
    const bindings = topology.bindings.filter(
      ({ destination }) => this.mode === 'declare' || exclusive.has(destination),
    );

    try {
      await each(topology.exchanges, ensureIn(this.found.exchanges));
      await each(topology.queues, ensureIn(this.found.queues));
      await each(bindings, (binding) => declarer.bind(binding, this.found.exchanges.get(binding.source)));
    } finally {
      await declarer.close();
    }
  }
}
