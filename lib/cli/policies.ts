// Checks how policies affect queues. AMQP does not show policies. If a policy and a queue both set a limit, the lower
// one applies.
import type { ListedQueue } from '../admin/queues/management.js';
import { groupBy, namespaceOf } from '../admin/queues/overview.js';
import { isCounterQueue, isDeadLetterQueue } from '../message/stored-format.js';
import { quote } from '../util/errors.js';
import type { Finding } from './finding.js';
import { counted } from './terminal.js';

export interface Policy {
  name: string;
  pattern: string;
  'apply-to': string;
  priority: number;
  definition: Record<string, unknown>;
}

const DANGERS: Record<string, string> = {
  expires: 'deletes an idle one with its messages',
  'message-ttl': 'expires messages',
  'max-length': 'drops or refuses messages',
  'max-length-bytes': 'drops or refuses messages',
  'delivery-limit': 'drops messages that were requeued',
  overflow: 'lets messages be dropped',
};

const LIMITS = ['max-length', 'max-length-bytes', 'message-ttl', 'expires', 'delivery-limit', 'consumer-timeout'];

/** RabbitMQ uses Perl-compatible patterns. JavaScript reads all but the rarest in the same way. */
export function patternOf({ pattern }: Policy): RegExp | undefined {
  try {
    return new RegExp(pattern);
  } catch {
    return undefined;
  }
}

/**
 * Only the policy with the highest priority applies. For an existing queue the broker reports its name, except for
 * operator policies.
 */
function effectivePolicy(policies: Policy[], queue: ListedQueue, named?: string | null): Policy | undefined {
  const kinds = ['all', 'queues', `${queue.type}_queues`];
  const matches = (policy: Policy): boolean =>
    named ? policy.name === named : kinds.includes(policy['apply-to']) && patternOf(policy)?.test(queue.name) === true;
  return policies.filter(matches).sort((one, other) => other.priority - one.priority)[0];
}

const describeQueues = ([first, ...others]: [ListedQueue, ...ListedQueue[]]): string =>
  `${quote(first.name)}${others.length > 0 ? ` and ${counted(others.length, 'other')}` : ''}`;

function dangersOf({ definition }: Policy): string[] {
  const isHarmless = (key: string, value: unknown): boolean =>
    (key === 'overflow' && value === 'reject-publish') || (key === 'delivery-limit' && Number(value) < 0);
  return Object.entries(definition)
    .filter(([key, value]) => Object.hasOwn(DANGERS, key) && !isHarmless(key, value))
    .map(([key, value]) => `${key}: ${String(value)} ${DANGERS[key]}`);
}

function loweredBy({ definition }: Policy, { arguments: args }: ListedQueue): string[] {
  return LIMITS.filter((key) => Number(definition[key]) >= 0 && Number(definition[key]) < Number(args[`x-${key}`])).map(
    (key) => `${key} to ${Number(definition[key])}, below the queue's own ${Number(args[`x-${key}`])}`,
  );
}

/** `deadLetterQueues` is needed for those whose names do not show what they are. */
export function policyFindings(
  policies: Policy[],
  areOperators: boolean,
  queues: ListedQueue[],
  deadLetterQueues: ReadonlySet<string>,
): Finding[] {
  const isGenerated = ({ name }: ListedQueue): boolean =>
    isDeadLetterQueue(name) || isCounterQueue(name) || namespaceOf(name) !== undefined || deadLetterQueues.has(name);
  const byPolicy = groupBy(queues, (queue) =>
    effectivePolicy(policies, queue, areOperators ? undefined : queue.policy),
  );

  return [...byPolicy].flatMap(([policy, matched]): Finding[] => {
    if (!policy) return [];
    const title = `The ${areOperators ? 'operator policy' : 'policy'} ${quote(policy.name)}`;
    const generated = groupBy(matched, isGenerated).get(true);
    const dangers = dangersOf(policy);
    const lowered = groupBy(
      matched.filter((queue) => !isGenerated(queue)),
      (queue) => loweredBy(policy, queue).join(', and '),
    );
    lowered.delete('');
    const danger = (affected: [ListedQueue, ...ListedQueue[]]): Finding => ({
      check: 'policy',
      subject: policy.name,
      problem: `${title} applies to ${describeQueues(affected)}, where messages wait, are parked or are counted: ${dangers.join('; ')}.`,
      cure: areOperators
        ? 'Narrow its pattern, or set an operator policy of a higher priority on those queues.'
        : 'Narrow its pattern, or import the shielding policies from "warren topology --format definitions".',
    });
    return [
      ...(generated && dangers.length > 0 ? [danger(generated)] : []),
      ...Array.from(lowered, ([change, affected]) => ({
        check: 'limit' as const,
        subject: policy.name,
        problem: `${title} sets ${change}, for ${describeQueues(affected)}.`,
        cure: "Raise it in the policy, narrow the policy's pattern, or lower the queue's option to match.",
      })),
    ];
  });
}
