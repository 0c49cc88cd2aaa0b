// What release 0.1.0 left in a broker. Only the command looks for it.
import type { Census, SurveySources } from '../admin/queues/survey.js';
import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import type { BrokerChannel } from '../broker/port.js';
import { ALL_RUNGS, queuesFor } from '../delay/ladder.js';
import { GeneratedNames, Header } from '../message/stored-format.js';
import { quote } from '../util/errors.js';
import type { Finding } from './finding.js';
import { hasExchange, hasQueue, type Connected } from './lookup.js';
import { shellWord } from './terminal.js';

/** The queue in which the delays to one exchange end. After a second there, the broker delivers them by itself. */
export interface V1DueQueue {
  name: string;
  namespace: string;
  /** Where its messages go. */
  exchange: string;
  consumers?: number;
}

/** There was a queue for each digit, from 1 ms. */
const WAITS = [1, 10].flatMap((place) => [1, 2, 3, 4, 5, 6, 7, 8, 9].map((digit) => digit * place)).concat(ALL_RUNGS);

const nameOf = (kind: 'due' | 'end', namespace: string, exchange: string): string =>
  `${namespace}.v1.${kind}${exchange && `.${exchange}`}`;

/** Feeds all the due queues of a namespace. */
const dueExchangeOf = (namespace: string): string => nameOf('due', namespace, '');

/** AMQP cannot list bindings, so an exchange of this name records that the queue has been migrated. */
const markerOf = ({ namespace, exchange }: V1DueQueue): string => nameOf('end', namespace, exchange);

/** A user with narrow rights may not ask about these names, and still gets the rest of a status. */
const ifRefused =
  (answer: boolean) =>
  (error: unknown): boolean => {
    if (!hasReplyCode(error, ReplyCode.accessRefused)) throw error;
    return answer;
  };

/** The names that the namespace's queues would have, if the broker has any of this format. */
export async function possibleV1Queues(services: Connected, namespace: string, exchanges: string[]): Promise<string[]> {
  if (!(await hasExchange(services, dueExchangeOf(namespace)).catch(ifRefused(false)))) return [];
  return [
    ...WAITS.map((wait) => `${namespace}.v1.delay.${wait}ms`),
    ...['', ...exchanges].map((exchange) => nameOf('due', namespace, exchange)),
  ];
}

export function v1DueQueuesIn(census: Census[]): V1DueQueue[] {
  return census.flatMap(({ name, consumers, listed }) => {
    // Its name was a guess that the broker would not confirm.
    if (!listed && consumers === undefined) return [];
    const [, namespace, exchange = ''] = /^(.+?)\.v1\.due(?:\.(.+))?$/s.exec(name) ?? [];
    return namespace === undefined ? [] : [{ name, namespace, exchange, consumers }];
  });
}

/**
 * Makes the delays that would end in this queue end in the present due queue. They record no due time, and only the
 * broker knows how long each has waited, so a copy could not keep its time. They therefore go on waiting where they are.
 */
export async function redirect(services: Connected, queue: V1DueQueue): Promise<void> {
  const names = new GeneratedNames(queue.namespace);
  const run = (step: (channel: BrokerChannel) => Promise<unknown>): Promise<unknown> =>
    services.connector.withChannel(`migrate ${quote(queue.name)}`, step);
  const binding = {
    source: dueExchangeOf(queue.namespace),
    destinationType: 'queue',
    routingKey: '',
    arguments: { 'x-match': 'all', [Header.delayTo]: queue.exchange },
  } as const;
  const marker = { type: 'fanout', durable: true, autoDelete: false, internal: true, arguments: {} };

  for (const needed of queuesFor(names, []))
    if (!(await hasQueue(services, needed.name))) await run((channel) => channel.declareQueue(needed));
  await run(async (channel) => {
    // In this order, a message has a route at every moment.
    await channel.bind({ ...binding, destination: names.dueQueue });
    await channel.unbind({ ...binding, destination: queue.name });
    await channel.declareExchange({ ...marker, name: markerOf(queue) });
  });
}

/** One for each namespace that needs `warren migrate`. A queue with a consumer is still served by an older release. */
export async function migrationFindings(census: Census[], sources: SurveySources): Promise<Finding[]> {
  const { application, management, connector } = sources;
  const own = application?.services.topology.names.namespace;
  const queues = v1DueQueuesIn(census).filter(
    ({ namespace, consumers }) => !consumers && namespace === (own ?? namespace),
  );
  if (queues.length === 0) return [];

  const listed = await management?.list<{ name: string }>('exchanges');
  const exists = async (exchange: string): Promise<boolean | undefined> =>
    listed
      ? listed.some(({ name }) => name === exchange)
      : connector && hasExchange({ connector }, exchange).catch(ifRefused(true));
  const namespaces = new Set<string>();
  for (const queue of queues) if (!(await exists(markerOf(queue)))) namespaces.add(queue.namespace);
  return Array.from(namespaces, (namespace) => ({
    check: 'old-format',
    subject: namespace,
    problem: `The namespace ${quote(namespace)} has delay queues of release 0.1.0, which no application reads.`,
    cure: `Run: warren migrate ${management ? `--management ${shellWord(management.base)}` : '<module>'}`,
  }));
}
