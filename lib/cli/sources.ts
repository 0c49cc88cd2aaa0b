// The sources of information about queues: a module, the management API and a connection.
import { Management } from '../admin/queues/management.js';
import { Survey, type SurveySources } from '../admin/queues/survey.js';
import { planExclusiveReading } from '../consuming/journal.js';
import type { RabbitModuleOptions } from '../runtime/module-options.js';
import type { Runtime } from '../runtime/runtime.js';
import type { PlannedQueue } from '../topology/plan/topology.js';
import { DEFAULTS } from '../util/defaults.js';
import { ConfigurationError } from '../util/errors.js';
import { misuse, type Flags, type Invocation, type Values } from './command.js';
import { brokerOptions, CONNECTION_FLAGS, withClient } from './connect.js';
import { possibleV1Queues } from './format-v1.js';
import { MODULE_FLAGS, withApplication } from './load-application.js';

export const MANAGEMENT_FLAGS = {
  management: {
    value: 'url',
    help: "the management API, such as http://host:15672; the broker URL's login by default",
  },
  vhost: { value: 'name', help: 'the virtual host, if there is no broker URL to name it; / by default' },
} satisfies Flags;

export const SURVEY_FLAGS = { ...MANAGEMENT_FLAGS, ...MODULE_FLAGS, ...CONNECTION_FLAGS } satisfies Flags;

export interface Sources extends SurveySources {
  application?: Runtime;
}

export function managementOf(flags: Values<typeof MANAGEMENT_FLAGS>, broker: RabbitModuleOptions): Management {
  try {
    return new Management({ url: flags.management ?? '', vhost: flags.vhost }, broker);
  } catch (error) {
    // Each validation error begins with the name of the setting.
    if (error instanceof ConfigurationError && /^(management|vhost) /.test(error.message)) misuse(`--${error.message}`);
    throw error;
  }
}

export function withSources(
  invocation: Invocation<typeof SURVEY_FLAGS>,
  work: (sources: Sources) => Promise<number>,
): Promise<number | void> {
  const connect = async (application?: Runtime): Promise<number> => {
    const { url, tls, credentials } = application?.options ?? {};
    const broker = await brokerOptions(invocation, { url, tls, credentials });
    const management = invocation.flags.management === undefined ? undefined : managementOf(invocation.flags, broker);
    if (management && !broker.url) return work({ application, management });
    return withClient(invocation, broker, (_client, { services }) =>
      work({ application, management, connector: services.connector }),
    );
  };
  return invocation.subject === '' ? connect() : withApplication(invocation, connect);
}

/** The queues that consumers make on first use, for their counts, waits and locks. */
export function consumerStateOf({ consumers, services }: Runtime): PlannedQueue[] {
  const { names } = services.topology;
  const own = consumers.queues.flatMap((queue) => {
    const { savesWaits, looksAhead, sources } = consumers.get(queue).parts.flow;
    return [
      ...(savesWaits ? [names.waits(queue)] : []),
      ...(looksAhead ? sources.map((source) => names.lock(source)) : []),
    ];
  });
  return (consumers.queues.length > 0 ? [names.crashes, ...own] : []).map(planExclusiveReading);
}

/** A survey that also finds the queues of release 0.1.0. */
export function surveyOf(
  sources: Sources,
  namespace = sources.application?.options.namespace ?? DEFAULTS.namespace,
): Survey {
  const exchanges = sources.application?.services.topology.plan.exchanges.map(({ name }) => name) ?? [];
  return new Survey(sources, namespace, (connector) => possibleV1Queues({ connector }, namespace, exchanges));
}
