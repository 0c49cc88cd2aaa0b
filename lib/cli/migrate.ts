import { quote } from '../util/errors.js';
import { defineCommand, misuse } from './command.js';
import { NAMESPACE_FLAG } from './connect.js';
import { Exit } from './exit-codes.js';
import { redirect, v1DueQueuesIn } from './format-v1.js';
import { SURVEY_FLAGS, surveyOf, withSources } from './sources.js';

export const migrate = defineCommand({
  name: 'migrate',
  operands: ['[module]'],
  summary: 'Hand the delays that release 0.1.0 left in the broker over to the present format.',
  flags: {
    'dry-run': { help: 'list the queues and change nothing' },
    namespace: {
      ...NAMESPACE_FLAG.namespace,
      help: "only this one; by default the module's, all that are listed, or warren",
    },
    ...SURVEY_FLAGS,
  },
  run(invocation) {
    const { flags, terminal } = invocation;
    const dryRun = flags['dry-run'] ?? false;

    return withSources(invocation, async (sources) => {
      const { application, management } = sources;
      const connector = sources.connector ?? misuse('There is no broker to connect to. Give --url, or set AMQP_URL.');
      const only = flags.namespace ?? application?.services.topology.names.namespace;
      const found = v1DueQueuesIn(await surveyOf(sources, only).take()).filter(
        ({ namespace }) => namespace === (only ?? namespace),
      );
      // An older release delivers these itself, and its relay could not read them in the present due queue.
      const inUse = new Set(found.filter(({ consumers }) => consumers).map(({ namespace }) => namespace));
      const queues = found.filter(({ namespace }) => !inUse.has(namespace));
      if (!dryRun) for (const queue of queues) await redirect({ connector }, queue);

      if (!management) {
        const covered = application
          ? "retries, and delays to queues and to the module's exchanges,"
          : 'retries and delays to queues';
        terminal.note(`AMQP cannot list queues, so only ${covered} were looked for. Give --management to find all.`);
      }
      terminal.result({ migrated: queues.map(({ name }) => name), inUse: [...inUse], dryRun }, () => [
        ...queues.map(({ name }) => `${dryRun ? 'Would migrate' : 'Migrated'} the delays that end in ${quote(name)}.`),
        ...Array.from(
          inUse,
          (namespace) =>
            `An older release still runs in the namespace ${quote(namespace)}, and delivers its delays. Run this again when it has stopped.`,
        ),
        ...(found.length === 0 ? ['Found nothing to migrate.'] : []),
      ]);
      return inUse.size === 0 ? Exit.ok : Exit.attention;
    });
  },
});
