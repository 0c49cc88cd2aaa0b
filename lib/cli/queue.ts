import type { ListedQueue } from '../admin/queues/management.js';
import type { BindingDefinition } from '../broker/port.js';
import { forwarded } from '../forwarding/forwarder.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { preservedDeathHeaders, type Send } from '../forwarding/republisher.js';
import { QueueReader } from '../admin/dead-letters/queue-reader.js';
import type { WireMessage } from '../message/message.js';
import { Header, isDeadLetterQueue, isDelayQueue, logicalQueueOf, partitionNames } from '../message/stored-format.js';
import type { Services } from '../runtime/services.js';
import { MOST_PARTITIONS } from '../topology/plan/options.js';
import { asWritten, intoPartitions, partitionsOf } from '../topology/plan/partitions.js';
import { DEFAULTS } from '../util/defaults.js';
import { quote, TopologyError } from '../util/errors.js';
import { ignore } from '../util/waiting.js';
import { defineCommand, misuse, wholeNumber, type Flags, type Invocation } from './command.js';
import { brokerOptions, CONNECTION_FLAGS, withClient } from './connect.js';
import { hasExchange, hasQueue, noSuch, requireQueue } from './lookup.js';
import { MANAGEMENT_FLAGS, managementOf } from './sources.js';
import { counted } from './terminal.js';

export function describeBinding({ source, destination, routingKey, arguments: args }: BindingDefinition): string {
  const criteria = Object.keys(args).length > 0 ? ` and ${JSON.stringify(args)}` : '';
  return `${quote(destination)} to ${quote(source)} with the key ${quote(routingKey)}${criteria}`;
}

/** The queues behind one name, those with the older messages first. */
async function partsOf(services: Services, queue: string): Promise<string[]> {
  const { exchange, partition } = partitionNames(queue);
  if (!(await hasExchange(services, exchange))) return [queue];
  for (let count = 1; count <= MOST_PARTITIONS; count++)
    if (await hasQueue(services, partition(0, count))) return [...partitionsOf(queue, count), queue];
  return [queue];
}

/** A dead letter keeps its death record, and is routed to a handler by the exchange and routing key in that record. */
function copyFor(queue: string, message: ReceivedMessage, { republisher }: Services): WireMessage {
  const copy = forwarded(republisher, message, queue);
  const { death } = message;
  if (!death) return copy;
  const isParked =
    isDeadLetterQueue(message.queue) ||
    (message.exchange === '' && message.wireHeaders[Header.deadQueue] !== undefined);
  // Other dead letters came through a dead-letter exchange, and a handler may be bound to that exchange.
  const { exchange, routingKey } = isParked || death.queue === logicalQueueOf(queue) ? death : message;
  Object.assign(copy.properties.headers!, preservedDeathHeaders(message), {
    [Header.exchange]: exchange,
    [Header.routingKey]: routingKey,
  });
  return copy;
}

/** The command is interactive, so a failed publish ends it and is not retried. */
async function movePage(page: ReceivedMessage[], to: string, services: Services): Promise<void> {
  const { republisher, publisher } = services;
  const moves = page.map(async (message) => {
    const send: Send = (terms) =>
      publisher.send(copyFor(to, message, services), { ...terms, timeout: DEFAULTS.publishTimeout });
    if (message.claim('acked')) await republisher.move(message, send, (error) => Promise.reject(error as Error));
  });
  const failure = (await Promise.allSettled(moves)).find((move) => move.status === 'rejected');
  if (failure) throw failure.reason;
}

const move = defineCommand({
  name: 'queue move',
  operands: ['<from>', '<to>'],
  summary: 'Move the messages that wait in one queue to another.',
  flags: {
    'dry-run': { help: 'count them and change nothing' },
    limit: { value: 'n', help: 'at most this many, oldest first' },
    ...CONNECTION_FLAGS,
  },
  run(invocation) {
    const { subject: from, rest: to = '', flags, terminal } = invocation;
    const dryRun = flags['dry-run'] ?? false;
    const limit = wholeNumber(flags.limit, 'limit') ?? Infinity;
    if (!from || !to) misuse("A queue's name is empty.");
    if (logicalQueueOf(from) === logicalQueueOf(to)) misuse('Name two different queues.');
    if (isDelayQueue(from) || isDelayQueue(to)) misuse('Only a relay moves delayed messages. See "warren relay".');

    return withClient(invocation, {}, async (_client, { services }) => {
      const { connector } = services;
      const parts = await partsOf(services, from);
      let total = 0;
      for (const part of parts) total = Math.min(limit, total + (await requireQueue(services, part)));
      await services.topology.refuseStream(from, 'move messages');
      await requireQueue(services, to);

      let moved = dryRun ? total : 0;
      for (const part of dryRun ? [] : parts) {
        await connector.withChannel('move messages', async (channel, pair) => {
          const reader = await QueueReader.open(channel, pair, connector.clock, part);
          const goal = Math.min(limit, moved + reader.total);
          try {
            for (let page; moved < goal && (page = await reader.take(goal - moved)).length > 0;) {
              await movePage(page, to, services);
              await reader.confirmAcks();
              terminal.progress({ seen: Math.min(total, (moved += page.length)), total });
            }
          } finally {
            await reader.requeue().catch(ignore);
          }
        });
      }
      terminal.result({ from, to, moved, dryRun }, () => [
        `${dryRun ? 'Would move' : 'Moved'} ${counted(moved, 'message')} from ${quote(from)} to ${quote(to)}.`,
      ]);
    });
  },
});

const UNBIND_FLAGS = {
  exchange: { short: 'e', value: 'name', help: 'only the bindings to this exchange' },
  key: { value: 'key', help: 'only those with exactly this key' },
  all: { help: "all of the queue's bindings" },
  'dry-run': { help: 'list them and change nothing' },
  ...MANAGEMENT_FLAGS,
  ...CONNECTION_FLAGS,
} satisfies Flags;

type Unbinding = Invocation<typeof UNBIND_FLAGS>;

async function unbindListed(invocation: Unbinding): Promise<BindingDefinition[]> {
  const { subject: queue, flags } = invocation;
  const management = managementOf(flags, await brokerOptions(invocation, {}));
  const own = (await management.bindings()).filter((listed) => {
    const { destination, destinationType } = asWritten(listed);
    return destinationType === 'queue' && destination === queue;
  });
  if (own.length === 0) {
    const exists = (await management.list<ListedQueue>('queues')).some(({ name }) => name === queue);
    throw exists ? new TopologyError(`${quote(queue)} has no bindings.`) : noSuch('queue', queue);
  }
  const chosen = own.filter(
    ({ source, routingKey }) => source === (flags.exchange ?? source) && routingKey === (flags.key ?? routingKey),
  );
  if (chosen.length === 0)
    throw new TopologyError(`${quote(queue)} has no such binding. List those that it has with --all --dry-run.`);
  if (!flags['dry-run']) for (const binding of chosen) await management.unbind(binding);
  return chosen.map(asWritten);
}

function unbindNamed(invocation: Unbinding): Promise<BindingDefinition[]> {
  const { subject: destination, flags, terminal } = invocation;
  const { exchange: source, key: routingKey } = flags;
  if (source === undefined || routingKey === undefined)
    misuse('AMQP cannot list bindings. Give both --exchange and --key, or --management.');
  const binding = { source, destination, destinationType: 'queue', routingKey, arguments: {} } as const;

  return withClient(invocation, {}, async (_client, { services }) => {
    await requireQueue(services, destination);
    if (!(await hasExchange(services, source))) throw noSuch('exchange', source);
    const made = (await hasExchange(services, partitionNames(destination).exchange))
      ? intoPartitions(binding)
      : binding;
    if (!flags['dry-run']) await services.connector.withChannel('unbind', (channel) => channel.unbind(made));
    terminal.note('AMQP does not tell whether the binding was there. With --management, a wrong key is an error.');
    return [binding];
  });
}

const unbind = defineCommand({
  name: 'queue unbind',
  operands: ['<queue>'],
  summary: "Remove a queue's bindings, so that it stops filling.",
  flags: UNBIND_FLAGS,
  async run(invocation) {
    const { subject: queue, flags, terminal } = invocation;
    const dryRun = flags['dry-run'] ?? false;
    if (Boolean(flags.all) === (flags.exchange !== undefined || flags.key !== undefined))
      misuse('Choose the bindings with --exchange and --key, or give --all alone.');
    const bindings = await (flags.management === undefined ? unbindNamed : unbindListed)(invocation);
    const unbound = bindings.map(({ source, routingKey, arguments: args }) => ({
      exchange: source,
      routingKey,
      arguments: args,
    }));
    terminal.result({ queue, unbound, dryRun }, () =>
      bindings.map((binding) => `${dryRun ? 'Would remove' : 'Removed'} the binding of ${describeBinding(binding)}.`),
    );
  },
});

export const QUEUE_COMMANDS = [move, unbind];
