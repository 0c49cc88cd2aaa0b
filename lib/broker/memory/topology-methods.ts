import { randomBytes } from 'node:crypto';
import { DIRECT_REPLY_TO, type BindingDefinition, type QueueDefinition, type QueueStatus } from '../port.js';
import {
  assertSame,
  assertSameArgument,
  assertSameQueueArguments,
  knownArguments,
  modelledQueueType,
  parseQueueArguments,
  refuseUnmodelled,
} from './arguments.js';
import { INDEX_BY_EXCHANGE_TYPE, type Binding } from './binding-index.js';
import { ClassicQueue } from './classic-queue.js';
import type { Arguments } from './encoding.js';
import { Exchange, type ExchangeIdentity } from './exchange.js';
import type { Queue } from './queue.js';
import { QuorumQueue } from './quorum-queue.js';
import { notModelled, preconditionFailed, refusal, resource } from './refusals.js';
import { StreamQueue } from './stream-queue.js';
import type { VirtualHost } from './virtual-host.js';

export type Encoded<Definition> = Omit<Definition, 'arguments'> & { readonly arguments: Arguments };

const QUEUE_CLASSES = { classic: ClassicQueue, quorum: QuorumQueue, stream: StreamQueue };
const MATCH_MODES: unknown[] = ['all', 'any', 'all-with-x', 'any-with-x'];

export const generatedName = (prefix: string): string => prefix + randomBytes(16).toString('base64url');

const withoutLineBreaks = (name: string): string => name.replace(/[\r\n]/g, '');
const notFound = (kind: 'queue' | 'exchange', name: string): Error => refusal('notFound', `no ${resource(kind, name)}`);
const statusOf = ({ name, messageCount, consumerCount }: Queue): QueueStatus => ({
  name,
  messages: messageCount,
  consumers: consumerCount,
});

function namedExchange(given: string): string {
  const name = withoutLineBreaks(given);
  if (name === '') throw refusal('accessRefused', 'operation not permitted on the default exchange');
  return name;
}

function refuseReservedName(kind: 'queue' | 'exchange', name: string): void {
  if (name.startsWith('amq.'))
    throw refusal('accessRefused', `${kind} name '${name}' contains reserved prefix 'amq.*'`);
}

function locked({ name }: Queue): Error {
  return refusal(
    'resourceLocked',
    `cannot obtain exclusive access to locked ${resource('queue', name)}. It could be originally declared on another ` +
      'connection or the exclusive property value does not match that of the original declaration.',
  );
}

/** One channel's methods on exchanges, queues and bindings, with RabbitMQ's checks in RabbitMQ's order. */
export class TopologyMethods {
  private lastDeclared = '';

  constructor(
    private readonly host: VirtualHost,
    private readonly connection: object,
  ) {}

  exchange(name: string): Exchange {
    const exchange = this.host.exchanges.get(name);
    if (!exchange) throw notFound('exchange', name);
    return exchange;
  }

  queue(given: string): Queue {
    const name = this.queueName(given);
    const queue = this.host.queues.get(name);
    if (!queue) throw notFound('queue', name);
    return this.accessible(queue);
  }

  declareExchange(definition: ExchangeIdentity): void {
    const { type, arguments: args } = definition;
    if (!INDEX_BY_EXCHANGE_TYPE.has(type)) throw notModelled(`exchange type '${type}'`);
    const name = namedExchange(definition.name);
    const owner = resource('exchange', name);
    refuseUnmodelled(args, ['alternate-exchange'], owner);
    const existing = this.host.exchanges.get(name);
    const isGuess = this.host.guessers.has(this.connection);
    if (existing && (isGuess || !existing.isGuess)) {
      const current = existing.identity;
      assertSame(owner, 'type', type, current.type);
      assertSame(owner, 'durable', definition.durable, current.durable);
      assertSame(owner, 'auto_delete', definition.autoDelete, current.autoDelete);
      assertSame(owner, 'internal', definition.internal, current.internal);
      return assertSameArgument(owner, 'alternate-exchange', args, current.arguments);
    }
    refuseReservedName('exchange', name);
    const alternate = args.get('alternate-exchange');
    if (alternate && alternate.type !== 'longstr') {
      throw preconditionFailed(`invalid type '${alternate.type}' for arg 'alternate-exchange' in ${owner}`);
    }
    if (existing) {
      existing.define({ ...definition, name });
      existing.isGuess = false;
    } else this.host.exchanges.set(name, new Exchange({ ...definition, name }, isGuess));
    this.host.routesChanged();
  }

  checkExchange(name: string): void {
    this.exchange(namedExchange(name));
  }

  deleteExchange(given: string): void {
    const name = namedExchange(given);
    if (name.startsWith('amq.')) {
      throw refusal('accessRefused', `deletion of system ${resource('exchange', name)} not allowed`);
    }
    const exchange = this.host.exchanges.get(name);
    if (exchange) this.host.deleteExchange(exchange);
  }

  declareQueue(definition: Encoded<QueueDefinition>): QueueStatus {
    const { exclusive, autoDelete } = definition;
    const given = withoutLineBreaks(definition.name);
    if (given.startsWith(DIRECT_REPLY_TO)) return this.checkQueue(given);
    const type = modelledQueueType(given, definition.arguments);
    if (given === '' && type !== 'classic') {
      throw preconditionFailed(`Cannot declare a server-named queue for type rabbit_${type}_queue`);
    }
    refuseReservedName('queue', given);

    const name = given || generatedName('amq.gen-');
    const label = resource('queue', name);
    const args = new Map(knownArguments(definition.arguments, this.host.traits));
    if (this.host.traits.fillsInQueueType) args.set('x-queue-type', { type: 'longstr', value: type });
    const durable = definition.durable && !exclusive;
    const owner = exclusive ? this.connection : undefined;

    const existing = this.host.queues.get(name);
    if (existing) {
      const current = existing.identity;
      if (current.owner !== owner) throw locked(existing);
      assertSame(label, 'durable', durable, current.durable);
      assertSame(label, 'auto_delete', autoDelete, current.autoDelete);
      assertSameQueueArguments(label, existing.type, args, current.arguments, this.host.traits);
      return this.checkQueue(name);
    }

    const settings = parseQueueArguments(name, type, args, this.host.traits);
    const unfit = autoDelete ? 'auto-delete' : exclusive ? 'exclusive-owner' : durable ? undefined : 'non-durable';
    if (type !== 'classic' && unfit) throw preconditionFailed(`invalid property '${unfit}' for ${label}`);
    const identity = { name, durable, autoDelete, owner, arguments: args };
    const queue = new QUEUE_CLASSES[type](this.host, identity, settings);
    this.host.queues.set(name, queue);
    queue.resume();
    this.host.routesChanged();
    this.lastDeclared = name;
    return statusOf(queue);
  }

  checkQueue(given: string): QueueStatus {
    const name = withoutLineBreaks(given);
    if (name === DIRECT_REPLY_TO || this.host.callers.has(name)) return { name, messages: 0, consumers: 1 };
    const queue = this.host.queues.get(name);
    if (!queue) throw notFound('queue', name);
    queue.redeclared();
    this.lastDeclared = name;
    return statusOf(this.accessible(queue));
  }

  deleteQueue(name: string): number {
    const queue = this.host.queues.get(withoutLineBreaks(this.queueName(name)));
    if (!queue) return 0;
    const { messageCount } = this.accessible(queue);
    this.host.deleteQueue(queue);
    return messageCount;
  }

  bind(definition: Encoded<BindingDefinition>): void {
    const binding = this.resolve(definition);
    if (binding instanceof Error) throw binding;
    this.checkAccess(binding);
    this.validate(binding, definition.arguments);
    this.host.bind(binding);
  }

  unbind(definition: Encoded<BindingDefinition>): void {
    const wanted = this.resolve(definition);
    const binding = wanted instanceof Error ? undefined : this.host.sourceOf(wanted).bindings.get(wanted.id);
    if (!binding) return;
    this.checkAccess(binding);
    this.host.unbind(binding);
  }

  /** An empty name stands for the queue that this channel declared last. */
  private queueName(name: string): string {
    if (name === '' && this.lastDeclared === '') throw refusal('notFound', 'no previously declared queue');
    return name || this.lastDeclared;
  }

  private accessible(queue: Queue): Queue {
    const { owner } = queue.identity;
    if (owner && owner !== this.connection) throw locked(queue);
    return queue;
  }

  private checkAccess(binding: Binding): void {
    const destination = this.host.destinationOf(binding);
    if (!(destination instanceof Exchange)) this.accessible(destination);
  }

  /** Returns the error for a missing source or destination without throwing it, because `unbind` ignores that case. */
  private resolve(definition: Encoded<BindingDefinition>): Binding | Error {
    const { destinationType: kind, destination: given, arguments: args } = definition;
    const name = kind === 'queue' ? withoutLineBreaks(this.queueName(given)) : namedExchange(given);
    const routingKey = given === '' && definition.routingKey === '' ? name : definition.routingKey;
    const source = namedExchange(definition.source);
    if (!this.host.exchanges.has(source)) return notFound('exchange', source);
    if (!(kind === 'queue' ? this.host.queues : this.host.exchanges).has(name)) return notFound(kind, name);

    const id = JSON.stringify([kind, name, routingKey, [...args].sort(([a], [b]) => (a < b ? -1 : 1))]);
    const values = Object.fromEntries([...args].map(([key, { value }]) => [key, value]));
    return { id, source, destination: name, destinationType: kind, routingKey, arguments: values };
  }

  private validate(binding: Binding, args: Arguments): void {
    const { routingKey } = binding;
    const { type } = this.host.sourceOf(binding).identity;
    const mode = args.get('x-match');
    if (type === 'headers' && mode && !MATCH_MODES.includes(mode.value)) {
      const value = JSON.stringify(mode.value);
      throw preconditionFailed(
        mode.type === 'longstr'
          ? `Invalid x-match field value <<${value}>>; expected all, any, all-with-x, or any-with-x`
          : `Invalid x-match field type ${mode.type} (value ${value}); expected longstr`,
      );
    }
    const hashes = routingKey.split('.').filter((word) => word === '#').length;
    const allowed = this.host.traits.maxHashWildcards;
    if (type === 'topic' && hashes > allowed) {
      throw preconditionFailed(
        `Topic binding key '${routingKey}' uses ${hashes} '#' wildcards, at most ${allowed} are allowed`,
      );
    }
  }
}
