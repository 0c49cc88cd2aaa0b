import type { BrokerConnection } from '../broker/port.js';
import { systemClock, type Timer } from '../core/clock.js';
import { ConnectionError, TopologyError } from '../core/errors.js';
import { ThrottledLog, type Log } from '../core/logger.js';
import type { GeneratedNames } from '../core/stored-format.js';
import { ignore, settlesWithin } from '../core/waiting.js';
import { Declarer, type TopologyMode } from './declarer.js';
import { planTopology, type TopologyNeed } from './plan-topology.js';
import { mergeTopologies, type PlannedExchange, type PlannedQueue, type Topology } from './topology.js';

interface Step {
  key: string;
  /** The queue or exchange that it makes, or binds. */
  name: string;
  run(declarer: Declarer): Promise<void>;
}

const RETRY_AFTER = 5000;
/** RabbitMQ 4 takes a minute to answer for a classic queue whose node is down, and nothing else should wait for that. */
const PATIENCE = 500;

const rethrow = (error: unknown): never => {
  throw error;
};

/** Holds an application's plan, and keeps the broker in line with it across connections. */
export class TopologyKeeper {
  plan: Topology = mergeTopologies();
  private readonly needs = new Set<TopologyNeed>();
  private connection?: BrokerConnection;
  /** The parts of the plan that the current connection has seen to, as JSON. */
  private applied = new Set<string>();
  /** The names whose declaration the current connection is still waiting for. */
  private stalled = new Set<string>();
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
    return this.inTurn(() => {
      this.applied = new Set();
      this.stalled = new Set();
      return isStartup ? this.apply(this.plan, this.applied) : this.restore();
    });
  }

  detach(): void {
    this.connection = undefined;
    this.retry?.cancel();
  }

  /** Applies what was added since the connection opened. */
  update(): Promise<void> {
    return this.inTurn(() => this.apply(this.plan, this.applied));
  }

  /** Declares everything again, after a sign that something was deleted. Callers share one pass. Never rejects. */
  repair(): Promise<void> {
    return (this.nextRepair ??= this.inTurn(() => {
      this.nextRepair = undefined;
      this.applied.clear();
      return this.restore();
    }).catch(ignore));
  }

  /** Applies something that is made on first use, outside the plan. Even `none` checks it: a message is about to depend on it. */
  ensure(part: Partial<Topology>): Promise<void> {
    return this.apply(mergeTopologies(part), new Set(), this.mode === 'none' ? 'verify' : this.mode);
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

  private inTurn(task: () => Promise<void>): Promise<void> {
    const result = this.turn.then(task);
    this.turn = result.catch(ignore);
    return result;
  }

  private stepsOf(topology: Topology): Step[] {
    const { found } = this;
    const ensure = <Item extends PlannedQueue | PlannedExchange>(item: Item, known: Map<string, Item>): Step => ({
      key: JSON.stringify(item),
      name: item.name,
      run: async (declarer) => {
        const existing = await declarer.ensure(item);
        if (existing === item) known.delete(item.name);
        else known.set(item.name, existing);
      },
    });
    const exclusive = new Set(topology.queues.filter((queue) => queue.exclusive).map(({ name }) => name));
    const bindings = topology.bindings.filter(
      ({ destination }) => this.mode === 'declare' || exclusive.has(destination),
    );
    return [
      ...topology.exchanges.map((exchange) => ensure(exchange, found.exchanges)),
      ...topology.queues.map((queue) => ensure(queue, found.queues)),
      ...bindings.map((binding): Step => ({
        key: JSON.stringify(binding),
        name: binding.destination,
        run: (declarer) => declarer.bind(binding, found.exchanges.get(binding.source)),
      })),
    ];
  }

  private newDeclarer(mode = this.mode): Declarer {
    if (!this.connection) throw new ConnectionError('There is no connection to declare the topology on.');
    return new Declarer(this.connection, mode);
  }

  /** Stops at the first problem. */
  private async apply(topology: Topology, applied: Set<string>, mode?: TopologyMode): Promise<void> {
    const declarer = this.newDeclarer(mode);
    try {
      for (const { key, run } of this.stepsOf(topology))
        if (!applied.has(key)) await run(declarer).then(() => applied.add(key));
    } finally {
      await declarer.close();
    }
  }

  /** Goes past what fails or stalls, and comes back to it: a consumer whose binding is missing would look healthy and hear nothing. */
  private async restore(): Promise<void> {
    const { applied, stalled } = this;
    let declarer = this.newDeclarer();
    try {
      for (const { key, name, run } of this.stepsOf(this.plan)) {
        if (applied.has(key) || stalled.has(name)) continue;
        const step = run(declarer).then(
          () => applied.add(key),
          (error: unknown) => (error instanceof TopologyError ? this.warnings.report(error.message) : rethrow(error)),
        );
        if (await settlesWithin(PATIENCE, step)) {
          await step;
          if (!applied.has(key)) this.restoreAfter(RETRY_AFTER);
          continue;
        }
        const busy = declarer;
        declarer = this.newDeclarer();
        stalled.add(name);
        void step.catch(ignore).then(() => {
          stalled.delete(name);
          this.restoreAfter(applied.has(key) ? 0 : RETRY_AFTER);
          return busy.close();
        });
      }
    } finally {
      await declarer.close();
    }
  }

  private restoreAfter(delay: number): void {
    if (!this.connection || (this.retry && delay > 0)) return;
    this.retry?.cancel();
    this.retry = systemClock.setTimer(delay, () => {
      this.retry = undefined;
      this.inTurn(() => this.restore()).catch(ignore);
    });
  }
}
