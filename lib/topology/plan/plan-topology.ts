import type { BindingDefinition } from '../../broker/port.js';
import {
  deadLetterQueueOf,
  isDeadLetterQueue,
  partitionNames,
  type GeneratedNames,
} from '../../message/stored-format.js';
import { refuse, within } from '../../util/checks.js';
import { quote } from '../../util/errors.js';
import { optionsOf, type ExchangeOptions } from './options.js';
import { asWritten, intoPartitions, planPartitions } from './partitions.js';
import { planBindings, planExchange } from './plan-exchange.js';
import { planQueue } from './plan-queue.js';
import {
  merge,
  statementsOf,
  type StatedExchange,
  type StatedQueue,
  type Statement,
  type TopologyNeed,
} from './statements.js';
import { TopologyIndex } from './topology-index.js';
import {
  endsOf,
  exchangeId,
  idOf,
  itemsOf,
  queueId,
  type Item,
  type PlannedExchange,
  type PlannedQueue,
} from './topology.js';

export type { NamedQueue, TopologyNeed } from './statements.js';

/** A queue or exchange that the application names. */
interface Subject {
  readonly id: string;
  /** Keyed by their text, so that a thousand consumers which name the same exchange share one statement. */
  statements: Map<string, Statement & { count: number }>;
  /** The queue or exchange itself, followed by the items that come with it, such as its bindings. */
  items: Item[];
}

/** Where the broker sends a queue's dead letters. It depends on the name alone, so no decorator changes it. */
export function brokerDeadLetterQueue(queue: string, names: GeneratedNames): string {
  return names.isInstanceQueue(queue) ? names.parked : deadLetterQueueOf(queue);
}

/** An application's declarations, checked and merged. A change plans only what it names. It touches no broker. */
export class Plan {
  readonly index: TopologyIndex;
  private readonly needs = new Map<TopologyNeed, Statement[]>();
  private readonly subjects = new Map<string, Subject>();

  constructor(
    private readonly names: GeneratedNames,
    changed: (id: string) => void = () => undefined,
  ) {
    this.index = new TopologyIndex(changed);
  }

  queue(name: string): PlannedQueue | undefined {
    return this.index.get(queueId(name)) as PlannedQueue | undefined;
  }

  exchange(name: string): PlannedExchange | undefined {
    return this.index.get(exchangeId(name)) as PlannedExchange | undefined;
  }

  bindingsFrom(exchange: string): BindingDefinition[] {
    return this.index.bindingsFrom(exchangeId(exchange));
  }

  /** As the application wrote them, also where they feed partitions. */
  bindingsTo(queue: string): BindingDefinition[] {
    if (!this.queue(queue)?.partitions) return this.index.bindingsTo(queueId(queue));
    return this.index.bindingsTo(exchangeId(partitionNames(queue).exchange)).map(asWritten);
  }

  exchangesFedBy(exchange: string): string[] {
    return this.index.onwardBindingsFrom(exchangeId(exchange)).map(({ destination }) => destination);
  }

  /** The ids of all that a need brought into the plan. */
  idsOf(need: TopologyNeed): string[] {
    const own = (this.needs.get(need) ?? []).flatMap(({ subject }) => this.subjects.get(subject)!.items);
    return [...itemsOf(need.generated ?? {}), ...own].map(idOf);
  }

  /** If the declarations are invalid or conflict, it throws a `ConfigurationError` and changes nothing. */
  add(needs: readonly TopologyNeed[]): void {
    const added = new Map(needs.filter((need) => !this.needs.has(need)).map((need) => [need, statementsOf(need)]));
    const statements = [...added.values()].flat();
    const touched = this.count(statements, 1);
    let planned: Map<Subject, Item[]>;
    try {
      planned = this.plan(touched);
    } catch (error) {
      for (const subject of this.count(statements, -1)) this.dropIfUnused(subject);
      throw error;
    }
    for (const [need, own] of added) {
      this.needs.set(need, own);
      for (const item of itemsOf(need.generated ?? {})) this.index.hold(item);
    }
    this.apply(planned);
  }

  remove(needs: readonly TopologyNeed[]): void {
    const removed = [...new Set(needs)];
    const statements = removed.flatMap((need) => this.needs.get(need) ?? []);
    const touched = this.count(statements, -1);
    for (const need of removed) {
      if (!this.needs.delete(need)) continue;
      for (const item of itemsOf(need.generated ?? {})) this.index.release(item);
    }
    try {
      this.apply(this.plan(touched));
    } catch {
      // The remaining declarations depend on an option that only the removed ones set, so they keep their current plan.
      this.apply(
        new Map([...touched].filter(({ statements }) => statements.size === 0).map((subject) => [subject, []])),
      );
    }
  }

  /** Returns the subjects that have gained or lost a statement. */
  private count(statements: readonly Statement[], change: 1 | -1): Set<Subject> {
    const touched = new Set<Subject>();
    for (const statement of statements) {
      const id = statement.subject;
      const subject: Subject = this.subjects.get(id) ?? { id, statements: new Map(), items: [] };
      this.subjects.set(id, subject);
      const known = subject.statements.get(statement.text) ?? { ...statement, count: 0 };
      if (known.count === 0 || known.count + change === 0) touched.add(subject);
      known.count += change;
      if (known.count > 0) subject.statements.set(known.text, known);
      else subject.statements.delete(known.text);
    }
    return touched;
  }

  private statementsOn(id: string): Statement[] {
    return [...this.subjects.get(id)!.statements.values()];
  }

  private dropIfUnused({ id, statements }: Subject): void {
    if (statements.size === 0) this.subjects.delete(id);
  }

  private plan(touched: Set<Subject>): Map<Subject, Item[]> {
    const planned = new Map<Subject, Item[]>();
    // The set can grow during the loop: when an exchange's type changes, its bindings must be planned again.
    for (const subject of touched) {
      const { id } = subject;
      const statements = [...subject.statements.values()];
      const [first] = statements;
      if (!first) planned.set(subject, []);
      else if (id === queueId(first.options.name)) planned.set(subject, this.queueItems(statements));
      else {
        const exchange = exchangeOf(statements);
        planned.set(subject, [exchange, ...this.bindingsOf(statements, 'exchange')]);
        if (exchange.type === this.exchange(exchange.name)?.type) continue;
        for (const binding of this.index.bindingsFrom(id)) {
          const [, destination] = endsOf(asWritten(binding));
          const bound = this.subjects.get(destination);
          if (bound) touched.add(bound);
        }
      }
    }
    return planned;
  }

  private apply(planned: Map<Subject, Item[]>): void {
    for (const [subject, items] of planned) {
      // The new items first, so that one which is in both lists never leaves the index.
      for (const item of items) this.index.hold(item, item === items[0]);
      for (const item of subject.items) this.index.release(item);
      subject.items = items;
      this.dropIfUnused(subject);
    }
  }

  private queueItems(statements: readonly Statement[]): Item[] {
    const { options, origin } = merge<StatedQueue>(statements);
    const { name, partitions, replaces } = options;
    const target = brokerDeadLetterQueue(name, this.names);
    const bindings = this.bindingsOf(statements, 'queue');
    return within(`${origin}, queue ${quote(name)}`, () => {
      // Made from its name alone, it would have no retention and no bindings, and its owner could not start.
      if (statements.every((each) => 'isOnlyRead' in each.options && each.options.isOnlyRead))
        return [{ ...this.queueOf(options), isExternal: true }];
      if (replaces !== undefined) this.checkReplacement(options, statements);
      const [queue, ...behind] =
        partitions && options.type !== 'stream'
          ? planPartitions(options, partitions, (each) => this.queueOf(each))
          : [this.queueOf(options)];
      return [
        replaces === undefined ? queue : { ...queue, replaces },
        ...(queue.arguments['x-dead-letter-routing-key'] === target ? [this.queueOf({ name: target })] : []),
        ...behind,
        ...(partitions ? bindings.map(intoPartitions) : bindings),
      ];
    });
  }

  private checkReplacement(
    { name, replaces, exclusive, autoDelete }: StatedQueue,
    statements: readonly Statement[],
  ): void {
    if (replaces === name) refuse('A queue cannot replace itself. Give it a new name.');
    if (exclusive || autoDelete)
      refuse(
        'This queue is temporary, so the messages that it takes over would be deleted with it. Remove replaces, or remove exclusive and autoDelete.',
      );
    for (const { exchange, routingKey } of statements.flatMap(({ options }) => options.bindings ?? [])) {
      if (routingKey === undefined && this.sourceOf(exchange).type === 'direct')
        refuse(
          "On a direct exchange the routing key defaults to the queue's name, which changes when a queue is replaced. Set routingKey.",
        );
    }
  }

  private sourceOf(exchange: string | ExchangeOptions): PlannedExchange {
    return exchangeOf(this.statementsOn(exchangeId(optionsOf(exchange).name)));
  }

  private queueOf(options: StatedQueue): PlannedQueue {
    const { name } = options;
    const generated = name === this.names.parked;
    const role = generated || isDeadLetterQueue(name) ? 'dead-letter' : (options.role ?? 'work');
    return { ...planQueue(options, role, brokerDeadLetterQueue(name, this.names)), generated };
  }

  private bindingsOf(statements: readonly Statement[], destinationType: 'queue' | 'exchange'): BindingDefinition[] {
    return statements.flatMap(({ options: { name, bindings = [] }, origin }) =>
      bindings.flatMap((binding) => {
        const source = this.sourceOf(binding.exchange);
        return within(origin, () => planBindings(binding, source, { destination: name, destinationType }));
      }),
    );
  }
}

function exchangeOf(statements: readonly Statement[]): PlannedExchange {
  const { options, origin } = merge<StatedExchange>(statements);
  return within(`${origin}, exchange ${quote(options.name)}`, () =>
    planExchange(options, options.isBoundByHeaders ?? false),
  );
}
