import type { ExchangeDefinition } from '../port.js';
import { INDEX_BY_EXCHANGE_TYPE, type Binding, type BindingIndex } from './binding-index.js';
import type { Arguments } from './encoding.js';

export type ExchangeIdentity = Omit<ExchangeDefinition, 'arguments'> & { readonly arguments: Arguments };

export class Exchange {
  readonly name: string;
  identity!: ExchangeIdentity;
  alternate: string | undefined;
  index!: BindingIndex;
  readonly bindings = new Map<string, Binding>();
  readonly inboundBindings = new Set<Binding>();

  constructor(
    identity: ExchangeIdentity,
    public isGuess = false,
  ) {
    this.name = identity.name;
    this.define(identity);
  }

  /** Keeps its bindings. */
  define(identity: ExchangeIdentity): void {
    this.identity = identity;
    this.alternate = identity.arguments.get('alternate-exchange')?.value as string | undefined;
    this.index = INDEX_BY_EXCHANGE_TYPE.get(identity.type)!();
    for (const binding of this.bindings.values()) this.index.add(binding);
  }

  add(binding: Binding): void {
    this.bindings.set(binding.id, binding);
    this.index.add(binding);
  }

  remove(binding: Binding): void {
    this.bindings.delete(binding.id);
    this.index.remove(binding);
  }
}
