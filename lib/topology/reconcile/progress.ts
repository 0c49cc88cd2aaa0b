import { hasReplyCode, ReplyCode } from '../../broker/broker-error.js';
import type { BindingDefinition, BrokerConnection } from '../../broker/port.js';
import { ConnectionError, type TopologyError } from '../../util/errors.js';
import type { TopologyIndex } from '../plan/topology-index.js';
import { endsOf, idOf, isBinding, type Item } from '../plan/topology.js';
import { Declarer } from './declarer.js';

const stateAfter = (refusal?: TopologyError): 'present' | 'absent' | 'refused' =>
  !refusal ? 'present' : hasReplyCode(refusal.cause, ReplyCode.notFound) ? 'absent' : 'refused';

/** Tracks how much of the plan one connection has declared. Everything is keyed by an item's id. */
export class Progress {
  /** What is to be declared. */
  readonly due: Set<string>;
  /** The queues and exchanges that the broker has yet to answer for. */
  readonly stalled = new Map<string, Promise<void>>();
  /** Stalled items that may still be missing or unbound. Each promise resolves once the broker's answer is known. */
  readonly unconfirmed = new Map<string, Promise<void>>();
  /** The items whose last declaration the broker refused. */
  readonly refused = new Map<string, TopologyError>();
  /**
   * Missing queues and exchanges, and bindings that were refused or not declared again since their source or
   * destination changed.
   */
  readonly brokenRoutes = new Map<string, TopologyError>();

  constructor(
    private readonly index: TopologyIndex,
    readonly connection?: BrokerConnection,
  ) {
    this.due = new Set(index.ids());
  }

  newDeclarer(): Declarer {
    if (!this.connection) throw new ConnectionError('There is no connection to declare the topology on.');
    return new Declarer(this.connection);
  }

  /** The answer that the item must wait for, if any. */
  stallOf(item: Item): Promise<void> | undefined {
    if (this.stalled.size === 0) return undefined;
    return (isBinding(item) ? endsOf(item) : [idOf(item)]).map((id) => this.stalled.get(id)).find(Boolean);
  }

  /** The reason why the binding may not deliver. A binding to a queue that only differs from the plan still works. */
  brokenRouteError(binding: BindingDefinition): TopologyError | undefined {
    return this.brokenRoutes.get(endsOf(binding)[1]) ?? this.brokenRoutes.get(idOf(binding));
  }

  record(id: string, refusal?: TopologyError): void {
    const item = this.index.get(id);
    if (!item) return;
    const earlier = this.refused.get(id);
    this.refused.delete(id);
    this.brokenRoutes.delete(id);
    if (refusal) this.refused.set(id, refusal);
    if (refusal && (isBinding(item) || stateAfter(refusal) === 'absent')) this.brokenRoutes.set(id, refusal);

    // If the state has changed, the item may have been deleted meanwhile, and its bindings with it.
    if (stateAfter(refusal) === stateAfter(earlier)) return;
    for (const binding of [...this.index.bindingsFrom(id), ...this.index.bindingsTo(id)]) {
      this.due.add(idOf(binding));
      this.brokenRoutes.set(idOf(binding), (refusal ?? earlier)!);
    }
  }

  repeat(ids: Iterable<string>): void {
    for (const id of ids) this.due.add(id);
  }

  forget(id: string): void {
    for (const known of [this.due, this.refused, this.brokenRoutes]) known.delete(id);
  }
}
