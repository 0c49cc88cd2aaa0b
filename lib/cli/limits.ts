// Compares the broker's limits with what an application needs.
import { randomUUID } from 'node:crypto';
import type { Management } from '../admin/queues/management.js';
import type { Census } from '../admin/queues/survey.js';
import type { Connector } from '../connection/connector.js';
import type { Runtime } from '../runtime/runtime.js';
import { messageOf } from '../util/errors.js';
import { CLI } from '../util/tuning/admin.js';
import { settlesWithin } from '../util/waiting.js';
import type { Finding } from './finding.js';
import { consumerStateOf } from './sources.js';

interface ListedLimits {
  value: Record<string, number>;
}

/**
 * No API reports `max_message_size`, but the broker's error for an oversized message does. The test message goes to a
 * queue that does not exist, so the broker drops it. Resolves to the reason if the broker refuses it or does not
 * answer.
 */
export async function refusalOfBody(connector: Connector, bytes: number): Promise<string | undefined> {
  let settle!: (error?: Error) => void;
  const answer = new Promise<Error | undefined>((resolve) => (settle = resolve));
  const message = { exchange: '', routingKey: randomUUID(), content: Buffer.alloc(bytes), properties: {} };
  return connector.withChannel(
    'try the largest body',
    async (channel) => {
      await channel.enableConfirms();
      channel.publish(message, false);
      if (!(await settlesWithin(CLI.probeTimeout, answer))) return 'the broker did not answer, and may have an alarm';
      const error = await answer;
      return error && messageOf(error);
    },
    { side: 'publishing', events: { confirmed: () => settle(), closed: settle } },
  );
}

export function sizeFinding(refusal: string, bytes: number): Finding | undefined {
  const [, limit] = /larger than (?:configured )?max size (\d+)/.exec(refusal) ?? [];
  return limit === undefined
    ? undefined
    : {
        check: 'limit',
        subject: 'max_message_size',
        problem: `The broker's max_message_size is ${limit} bytes, below limits.bodySize, which is ${bytes}.`,
        cure: `Set limits.bodySize to ${limit}, or raise max_message_size in rabbitmq.conf.`,
      };
}

/** The limits of the virtual host and of the user, for one instance of the application. */
export async function quotaFindings(
  management: Management,
  census: Census[],
  application?: Runtime,
): Promise<Finding[]> {
  const needs: Record<string, [count: number, what: string]> = {
    'max-connections': [2, 'connections, one to publish and one to consume'],
    // One more each to publish and to relay delays.
    'max-channels': [(application?.consumers.queues.length ?? 0) + 2, 'channels'],
    'max-queues': [
      new Set([...census, ...(application ? consumerStateOf(application) : [])].map(({ name }) => name)).size + 1,
      'queues, with room for a delay queue, which is made on first use',
    ],
  };
  const owners = {
    vhost: await management.list<ListedLimits>('vhost-limits'),
    user: await management.get<ListedLimits>('user-limits', management.user),
  };
  return Object.entries(owners).flatMap(([owner, [limits]]) =>
    Object.entries(needs).flatMap(([key, [count, what]]): Finding[] => {
      const limit = limits?.value[key] ?? -1;
      if (limit < 0 || limit >= count) return [];
      const problem = `The ${owner === 'user' ? owner : 'virtual host'} has ${key} ${limit}, and an application needs at least ${count} ${what}.`;
      return [{ check: 'limit', subject: key, problem, cure: `Raise it with rabbitmqctl set_${owner}_limits.` }];
    }),
  );
}
