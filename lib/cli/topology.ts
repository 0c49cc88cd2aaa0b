import { failureTargetsOf } from '../admin/queues/diagram.js';
import { quote } from '../util/errors.js';
import type { Runtime } from '../runtime/runtime.js';
import { ALL_RUNGS, queuesFor, SECOND } from '../delay/ladder.js';
import { mergeTopologies, type Topology } from '../topology/plan/topology.js';
import { choice, defineCommand, misuse, type Flags, type Invocation } from './command.js';
import { CONNECTION_FLAGS, withClient } from './connect.js';
import { toDefinitions } from './definitions.js';
import { Exit } from './exit-codes.js';
import { MODULE_FLAGS, withApplication } from './load-application.js';
import { toMermaid } from './mermaid.js';
import { shieldsOf } from './shields.js';
import { consumerStateOf } from './sources.js';
import { counted, type Terminal } from './terminal.js';

const FLAGS = {
  format: { value: 'name', help: 'mermaid, the default, or definitions, which --json also gives' },
  vhost: { value: 'name', help: 'the virtual host in the definitions; / by default' },
  delays: { value: 'which', help: 'all: the queues for any delay. known: only for those that decorators state' },
  check: { help: 'compare the plan with a broker, and change nothing' },
  ...MODULE_FLAGS,
  ...CONNECTION_FLAGS,
} satisfies Flags;

type Delays = 'all' | 'known';

/** The plan, with what an application that may declare would make on first use. */
function wholePlan(application: Runtime, delays: Delays): Topology {
  const { names, plan } = application.services.topology;
  // Every application relays delayed messages. A delay of one second is enough to plan the queues for that.
  const delayQueues = queuesFor(names, delays === 'all' ? ALL_RUNGS : [SECOND]);
  return mergeTopologies({ queues: [...delayQueues, ...consumerStateOf(application)] }, plan);
}

function printDefinitions(terminal: Terminal, runtime: Runtime, delays: Delays, vhost: string): void {
  const { consumers, services } = runtime;
  const plan = wholePlan(runtime, delays);
  const shields = shieldsOf(plan, services.topology.names, consumers.deadLetterQueues);
  terminal.printJson({ ...toDefinitions(plan, vhost), policies: shields.map((shield) => ({ vhost, ...shield })) });
  if (plan.queues.some(({ exclusive }) => exclusive))
    terminal.note(
      'Exclusive queues are left out. The application makes them itself, and needs the right to configure them.',
    );
  for (const item of [...plan.exchanges, ...plan.queues.filter(({ exclusive }) => !exclusive)]) {
    if (!item.durable || item.autoDelete || item.arguments['x-expires'] !== undefined)
      terminal.note(`${quote(item.name)} is temporary. Once it is gone, only another import brings it back.`);
  }
}

async function check(invocation: Invocation<typeof FLAGS>, application: Runtime, delays?: Delays): Promise<number> {
  const { topology } = application.services;
  const makesTheRest = topology.mode === 'declare' && delays === undefined;
  const plan = makesTheRest ? topology.plan : wholePlan(application, delays ?? 'all');
  const { url, tls, credentials } = application.options;

  return withClient(invocation, { url, tls, credentials }, async (_client, { services }) => {
    const errors = await services.connector.withConnection('compare the topology', ({ consuming }) =>
      services.topology.compare(plan, consuming),
    );
    const problems = errors.map(({ message }) => message);
    const broker = services.connector.broker.addresses.join(', ');
    const checked = {
      exchanges: plan.exchanges.length,
      queues: plan.queues.filter(({ exclusive }) => !exclusive).length,
    };
    const unchecked = { bindings: plan.bindings.length };
    invocation.terminal.result({ broker, ok: problems.length === 0, problems, checked, unchecked }, () => [
      ...problems,
      `${counted(problems.length, 'problem')} in ${counted(checked.exchanges, 'exchange')} and ${counted(checked.queues, 'queue')} on ${broker}.`,
      `Not checked: ${counted(unchecked.bindings, 'binding')}, because AMQP cannot list bindings.`,
      'Options are compared only where the user has the right to configure.',
    ]);
    return problems.length === 0 ? Exit.ok : Exit.topology;
  });
}

export const topology = defineCommand({
  name: 'topology',
  operands: ['<module>'],
  summary: "Print a compiled Nest module's exchanges and queues, or check them on a broker.",
  flags: FLAGS,
  run(invocation) {
    const { flags, terminal } = invocation;
    const delays = choice(flags.delays, 'delays', 'all', 'known');
    const format =
      choice(flags.format, 'format', 'mermaid', 'definitions') ?? (terminal.wantsJson ? 'definitions' : 'mermaid');
    if (flags.check && (flags.format ?? flags.vhost) !== undefined)
      misuse('--check takes neither --format nor --vhost. It compares the virtual host in the URL.');

    return withApplication(invocation, (runtime) => {
      if (flags.check) return check(invocation, runtime, delays);

      if (format === 'definitions') return printDefinitions(terminal, runtime, delays ?? 'all', flags.vhost ?? '/');
      const { plan, names } = runtime.services.topology;
      const readers = runtime.consumers.plans.map(({ queue, stream }) => ({ queue, stream, handlers: [] }));
      const schedules = new Map(runtime.consumers.plans.map(({ queue, cron }) => [queue, cron?.timetable.description]));
      const lines = toMermaid(plan, names, failureTargetsOf(runtime), readers, schedules);
      terminal.result({ mermaid: lines.join('\n') }, () => lines);
    });
  },
});
