import { headersCriteria, headersMatcher } from '../headers-match.js';
import type { BindingDefinition } from '../port.js';
import { TopicIndex } from '../topic-index.js';
import type { FieldTable } from '../../message/message.js';
import type { QueuedMessage } from './queued-message.js';

/** A binding. Its source and destination exist for as long as it does. */
export interface Binding extends BindingDefinition {
  /** Two bindings of one source have the same value here if RabbitMQ treats them as the same binding. */
  readonly id: string;
}

/** How one type of exchange finds a message's bindings without looking at the others. */
export interface BindingIndex {
  add(binding: Binding): void;
  remove(binding: Binding): void;
  /** Appends to `found`, perhaps more than once. */
  match(message: QueuedMessage, found: Binding[]): void;
}

class Buckets<K> extends Map<K, Set<Binding>> {
  add(key: K, binding: Binding): void {
    this.set(key, (this.get(key) ?? new Set<Binding>()).add(binding));
  }

  remove(key: K, binding: Binding): void {
    const bucket = this.get(key);
    if (bucket?.delete(binding) && bucket.size === 0) this.delete(key);
  }
}

function collect(bindings: Set<Binding> | undefined, found: Binding[]): void {
  if (bindings) for (const binding of bindings) found.push(binding);
}

function fanoutIndex(): BindingIndex {
  const all = new Set<Binding>();
  return {
    add: (binding) => all.add(binding),
    remove: (binding) => all.delete(binding),
    match: (_message, found) => collect(all, found),
  };
}

function keyIndex(
  keys: Pick<TopicIndex<Binding>, 'add' | 'remove'>,
  find: (key: string) => Set<Binding> | undefined,
): BindingIndex {
  return {
    add: (binding) => keys.add(binding.routingKey, binding),
    remove: (binding) => keys.remove(binding.routingKey, binding),
    match({ routingKeys }, found) {
      for (const key of routingKeys) collect(find(key), found);
    },
  };
}

function directIndex(): BindingIndex {
  const keys = new Buckets<string>();
  return keyIndex(keys, (key) => keys.get(key));
}

/** Most messages repeat a few routing keys, whose matches are kept. */
const RECENT_KEYS = 256;

function topicIndex(): BindingIndex {
  const patterns = new TopicIndex<Binding>();
  const recent = new Map<string, Set<Binding>>();
  const changing =
    (method: 'add' | 'remove') =>
    (pattern: string, binding: Binding): void => {
      recent.clear();
      patterns[method](pattern, binding);
    };
  return keyIndex({ add: changing('add'), remove: changing('remove') }, (key) => {
    if (recent.size === RECENT_KEYS) recent.clear();
    return recent.get(key) ?? recent.set(key, patterns.match(key)).get(key);
  });
}

/** Stands for a criterion that a lookup cannot decide: presence alone, or a structured value. */
const ANY_VALUE = Symbol('any value');
const lookupValue = (wanted: unknown): unknown => (typeof wanted === 'object' ? ANY_VALUE : wanted);

/** Files a binding under headers of which a matching message must have one, then tests only those candidates. */
class HeadersIndex implements BindingIndex {
  private readonly byHeader = new Map<string, Buckets<unknown>>();
  private readonly unconditional = new Set<Binding>();
  private readonly matchers = new Map<Binding, (headers: FieldTable) => boolean>();

  add(binding: Binding): void {
    const { criteria, needsAll } = headersCriteria(binding.arguments);
    this.matchers.set(binding, headersMatcher(binding.arguments));
    if (needsAll && criteria.length === 0) this.unconditional.add(binding);
    const crowding = ([name, wanted]: [string, unknown]): number =>
      this.byHeader.get(name)?.get(lookupValue(wanted))?.size ?? 0;
    const filedUnder = needsAll ? criteria.sort((a, b) => crowding(a) - crowding(b)).slice(0, 1) : criteria;
    for (const [name, wanted] of filedUnder) {
      const values = this.byHeader.get(name) ?? new Buckets();
      values.add(lookupValue(wanted), binding);
      this.byHeader.set(name, values);
    }
  }

  remove(binding: Binding): void {
    this.matchers.delete(binding);
    this.unconditional.delete(binding);
    for (const [name, wanted] of headersCriteria(binding.arguments).criteria) {
      const values = this.byHeader.get(name);
      values?.remove(lookupValue(wanted), binding);
      if (values?.size === 0) this.byHeader.delete(name);
    }
  }

  match({ properties: { headers = {} } }: QueuedMessage, found: Binding[]): void {
    collect(this.unconditional, found);
    const candidates: Binding[] = [];
    for (const name in headers) {
      const values = this.byHeader.get(name);
      if (!values) continue;
      collect(values.get(headers[name]), candidates);
      collect(values.get(ANY_VALUE), candidates);
    }
    for (const binding of candidates) if (this.matchers.get(binding)!(headers)) found.push(binding);
  }
}

export const INDEX_BY_EXCHANGE_TYPE = new Map<string, () => BindingIndex>([
  ['direct', directIndex],
  ['fanout', fanoutIndex],
  ['topic', topicIndex],
  ['headers', () => new HeadersIndex()],
]);
