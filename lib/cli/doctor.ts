import { isDeepStrictEqual } from 'node:util';
import { NotAuthorised, type ListedQueue, type Management } from '../admin/queues/management.js';
import { groupBy, overviewOf, type Overview } from '../admin/queues/overview.js';
import type { Census } from '../admin/queues/survey.js';
import type { BindingDefinition } from '../broker/port.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { StoredMessage } from '../receiving/stored-message.js';
import { queuesFor, SECOND } from '../delay/ladder.js';
import { GeneratedNames, isCounterQueue, isDeadLetterQueue } from '../message/stored-format.js';
import { routingByAddress } from '../runtime/routing.js';
import type { Runtime } from '../runtime/runtime.js';
import { asWritten } from '../topology/plan/partitions.js';
import { DEFAULT_LIMITS } from '../util/limits.js';
import { quote } from '../util/errors.js';
import { defineCommand, misuse } from './command.js';
import { deliveryLimitFindings } from './delivery-limits.js';
import { Exit } from './exit-codes.js';
import type { Finding } from './finding.js';
import { migrationFindings } from './format-v1.js';
import { quotaFindings, refusalOfBody, sizeFinding } from './limits.js';
import { patternOf, policyFindings, type Policy } from './policies.js';
import { describeBinding } from './queue.js';
import { consumerStateOf, SURVEY_FLAGS, surveyOf, withSources, type Sources } from './sources.js';
import { counted, shellWord } from './terminal.js';

/** What the checks share. */
interface CheckContext extends Sources {
  management: Management;
  census: Census[];
  overview: Overview;
  /** The bindings to queues. Those of a partitioned queue are listed under its logical name. */
  bindings: BindingDefinition[];
}

/** A string says what could not be checked, and why. */
type Check = (context: CheckContext) => (Finding | string)[] | Promise<(Finding | string)[]>;

const NEEDS_COUNTS = 'the broker collects no statistics. Give --url too.';

const policies: Check = async ({ management, application, census, overview }) => {
  // The queues for delays and crashes are made on first use, and a policy will apply to them then.
  const future = overview.namespaces
    .flatMap(({ namespace }) => queuesFor(new GeneratedNames(namespace), [SECOND]))
    .concat(application ? [...application.services.topology.plan.queues, ...consumerStateOf(application)] : [])
    .map((queue) => ({ ...queue, type: queue.arguments['x-queue-type'] as string }));
  const existing = census.flatMap(({ listed }) => listed ?? []);
  const known = new Set(existing.map(({ name }) => name));
  const queues = [...existing, ...future.filter(({ name }) => !known.has(name) && known.add(name))];
  const deadLetterQueues = application?.consumers.deadLetterQueues ?? new Set<string>();

  const reports: (Finding | string)[] = [];
  for (const kind of ['policies', 'operator-policies'] as const) {
    const listed = await management.list<Policy>(kind);
    reports.push(
      ...policyFindings(listed, kind === 'operator-policies', queues, deadLetterQueues),
      ...listed
        .filter((policy) => !patternOf(policy))
        .map(({ name }) => `which queues the policy ${quote(name)} will match: JavaScript cannot read its pattern.`),
    );
  }
  return reports;
};

/** Whether the module declares the binding, or a handler would accept a message that arrives through it. */
function isClaimed(binding: BindingDefinition, { consumers, services: { topology } }: Runtime): boolean {
  const { source, destination, routingKey, arguments: headers } = binding;
  const plan = consumers.plans.find(({ queue }) => queue === destination);
  if (!plan || plan.holdsDeadLetters) return true;
  const isSame = (own: BindingDefinition): boolean =>
    own.source === source && own.routingKey === routingKey && isDeepStrictEqual({ ...own.arguments }, headers);
  if (topology.bindingsTo(destination).some(isSame)) return true;
  const sample = new StoredMessage(destination, {
    exchange: source,
    // Doubling "#" makes two words, so that a handler's "*" does not match it.
    routingKey: routingKey.replaceAll('#', '#.#'),
    properties: { headers },
    content: Buffer.alloc(0),
    tag: 0,
    redelivered: false,
  });
  return routingByAddress(plan, topology).match(sample as ReceivedMessage).handler !== undefined;
}

/** `queue unbind` chooses by exchange and key, which a binding with arguments may share with one that is needed. */
const removalOf = ({ source, destination, routingKey, arguments: args }: BindingDefinition): string =>
  Object.keys(args).length > 0
    ? " on the queue's page of the management UI."
    : `: warren queue unbind ${shellWord(destination)} --exchange ${shellWord(source)} --key ${shellWord(routingKey)}`;

const unclaimedBindings: Check = ({ application, bindings }) =>
  application
    ? bindings
        .filter((binding) => !isClaimed(binding, application))
        .map((binding) => ({
          check: 'unclaimed-binding',
          subject: binding.destination,
          problem: `No method claims the binding of ${describeBinding(binding)}. Messages that arrive through it are parked.`,
          cure: `Add a method, or remove it${removalOf(binding)}`,
        }))
    : ['bindings that no method claims. Give a compiled module.'];

const idleQueues: Check = async ({ management, census, bindings }) => {
  const listed = [
    ...census.flatMap((queue) => queue.listed ?? []),
    ...(await management.list<ListedQueue>('exchanges')),
  ];
  // Queues that collect dead letters or unroutable messages are not expected to have a consumer.
  const fallbackExchanges = new Set(
    listed.flatMap(({ arguments: args }) => [args['x-dead-letter-exchange'], args['alternate-exchange']]),
  );
  const bindingsByQueue = groupBy(
    bindings.filter(({ source }) => !fallbackExchanges.has(source)),
    ({ destination }) => destination,
  );
  return overviewOf(census).queues.flatMap(({ name, ready, consumers }): (Finding | string)[] => {
    const binding = bindingsByQueue.get(name)?.[0];
    if (!binding || isDeadLetterQueue(name)) return [];
    if (consumers !== 0) return consumers === null ? [`whether queues have consumers: ${NEEDS_COUNTS}`] : [];
    return [
      {
        check: 'no-consumer',
        subject: name,
        problem: `${quote(name)} is bound to ${quote(binding.source)} and has no consumer, so it only fills. It holds ${counted(ready ?? 0, 'message')}.`,
        cure: `Start its service. If it is retired: warren queue unbind ${shellWord(name)} --all --management ${shellWord(management.base)}, then warren queue move.`,
      },
    ];
  });
};

const relays: Check = ({ overview }) =>
  overview.namespaces.flatMap(({ namespace, unrelayed }): (Finding | string)[] => {
    if (!unrelayed) return unrelayed === null ? [`whether delays have a relay: ${NEEDS_COUNTS}`] : [];
    const problem = `Nobody relays ${counted(unrelayed, 'due message')} of the namespace ${quote(namespace)}.`;
    const cure = `Start one of its applications, or run: warren relay --namespace ${shellWord(namespace)}`;
    return [{ check: 'no-relay', subject: namespace, problem, cure }];
  });

const classicQueues: Check = async ({ management, census }) => {
  const classic = census.filter(
    // A rate limit needs a classic queue, so its counter is not reported.
    ({ name, listed }) => listed?.type === 'classic' && !listed.exclusive && !isCounterQueue(name),
  );
  if (classic.length === 0) return [];
  const nodes = await management.get('nodes').catch((error: unknown) => {
    if (!(error instanceof NotAuthorised)) throw error;
  });
  if (!nodes) return ['classic queues in a cluster: listing its nodes needs the monitoring tag.'];
  return (nodes.length > 1 ? classic : []).map(({ name }) => ({
    check: 'classic-in-cluster',
    subject: name,
    problem: `${quote(name)} is a classic queue in a cluster of ${nodes.length} nodes. While its node is down, so is the queue.`,
    cure: "Give it a new name with type: 'quorum', and name the old one in replaces.",
  }));
};

const deliveryLimits: Check = ({ census, application }) => deliveryLimitFindings(census, application);

const bodySize: Check = async ({ connector, application }) => {
  if (!connector) return ["the broker's max_message_size, which only AMQP tells. Give --url too."];
  const { bodySize: bytes } = application?.services.limits ?? DEFAULT_LIMITS;
  const refusal = await refusalOfBody(connector, bytes);
  return refusal === undefined ? [] : [sizeFinding(refusal, bytes) ?? `the broker's max_message_size: ${refusal}.`];
};

const quotas: Check = ({ management, census, application }) => quotaFindings(management, census, application);

const oldFormats: Check = (context) => migrationFindings(context.census, context);

const CHECKS = [
  policies,
  unclaimedBindings,
  idleQueues,
  relays,
  oldFormats,
  classicQueues,
  deliveryLimits,
  quotas,
  bodySize,
];

export const doctor = defineCommand({
  name: 'doctor',
  operands: ['[module]'],
  summary: 'Find policies, bindings and limits that endanger messages, and say how to fix each.',
  flags: SURVEY_FLAGS,
  run(invocation) {
    const { flags, terminal } = invocation;
    if (flags.management === undefined) misuse('Give --management, with the URL of the management API.');

    return withSources(invocation, async (sources) => {
      const management = sources.management!;
      const census = await surveyOf(sources).take();
      const bindings = (await management.bindings()).map(asWritten).filter((each) => each.destinationType === 'queue');
      const context = { ...sources, management, census, bindings, overview: overviewOf(census, sources.application) };
      const reports: (Finding | string)[] = [];
      for (const check of CHECKS) reports.push(...(await check(context)));

      const findings = reports.filter((report) => typeof report !== 'string');
      const unchecked = [...new Set(reports.filter((report) => typeof report === 'string'))];
      terminal.result({ vhost: management.vhost, ok: findings.length === 0, findings, unchecked }, () => [
        ...findings.flatMap(({ problem, cure }) => [problem, `  ${cure}`, '']),
        ...unchecked.map((what) => `Not checked: ${what}`),
        `${counted(findings.length, 'problem')} in the virtual host ${quote(management.vhost)}.`,
      ]);
      return findings.length === 0 ? Exit.ok : Exit.attention;
    });
  },
});
