import { isDeepStrictEqual } from 'node:util';
import type { BindingDefinition } from '../../broker/port.js';
import { SetMap } from '../../util/set-map.js';
import { endsOf, idOf, isBinding, isQueue, type Item, type Topology } from './topology.js';

interface Entry {
  /**
   * The item as the application declared it. It takes precedence over `implied`, a default that came with another item.
   */
  declared?: Item;
  implied?: Item;
  references: number;
}

/** Queues, exchanges and bindings by id. Each is reference-counted through `hold` and `release`. */
export class TopologyIndex {
  private readonly entries = new Map<string, Entry>();
  private readonly bySource = new SetMap<string, BindingDefinition>();
  /** Those of `bySource` that lead to an exchange. */
  private readonly onwardBySource = new SetMap<string, BindingDefinition>();
  private readonly byDestination = new SetMap<string, BindingDefinition>();
  private cached?: Topology;

  /** `changed` is called for each item that is added, removed or redefined. */
  constructor(private readonly changed: (id: string) => void) {}

  get(id: string): Item | undefined {
    const entry = this.entries.get(id);
    return entry?.declared ?? entry?.implied;
  }

  ids(): Iterable<string> {
    return this.entries.keys();
  }

  bindingsFrom(id: string): BindingDefinition[] {
    return this.bySource.get(id);
  }

  onwardBindingsFrom(id: string): BindingDefinition[] {
    return this.onwardBySource.get(id);
  }

  bindingsTo(id: string): BindingDefinition[] {
    return this.byDestination.get(id);
  }

  /** Everything, as plain data. */
  snapshot(): Topology {
    if (this.cached) return this.cached;
    const topology: Topology = { exchanges: [], queues: [], bindings: [] };
    for (const id of this.ids()) {
      const item = this.get(id)!;
      if (isBinding(item)) topology.bindings.push(item);
      else if (isQueue(item)) topology.queues.push(item);
      else topology.exchanges.push(item);
    }
    return (this.cached = topology);
  }

  hold(item: Item, isDeclared = false): void {
    this.edit(item, (entry) => {
      entry.references++;
      if (isDeclared) entry.declared = item;
      else entry.implied ??= item;
    });
  }

  release(item: Item): void {
    this.edit(item, (entry) => {
      if (entry.declared === item) entry.declared = undefined;
      if (--entry.references === 0) entry.implied = undefined;
    });
  }

  private edit(item: Item, change: (entry: Entry) => void): void {
    const id = idOf(item);
    const before = this.get(id);
    const entry = this.entries.get(id) ?? { references: 0 };
    change(entry);
    if (entry.references > 0) this.entries.set(id, entry);
    else this.entries.delete(id);

    const after = this.get(id);
    if (isDeepStrictEqual(before, after)) return;
    const binding = after ?? before!;
    if (isBinding(binding)) {
      const [source, destination] = endsOf(binding);
      const method = after ? 'add' : 'delete';
      this.bySource[method](source, binding);
      this.byDestination[method](destination, binding);
      if (binding.destinationType === 'exchange') this.onwardBySource[method](source, binding);
    }
    this.cached = undefined;
    this.changed(id);
  }
}
