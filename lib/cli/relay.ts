import { once } from 'node:events';
import { quote } from '../util/errors.js';
import { defineCommand } from './command.js';
import { CONNECTION_FLAGS, NAMESPACE_FLAG, withClient } from './connect.js';

export async function untilSignalled(): Promise<void> {
  const done = new AbortController();
  await Promise.race(['SIGINT', 'SIGTERM'].map((name) => once(process, name, { signal: done.signal })));
  done.abort();
}

export const relay = defineCommand({
  name: 'relay',
  operands: [],
  summary: 'Deliver delayed messages when they are due, until it is stopped.',
  flags: {
    'no-declare': { help: 'do not create the queues that delays wait in' },
    ...NAMESPACE_FLAG,
    ...CONNECTION_FLAGS,
  },
  async run(invocation) {
    const { flags, terminal } = invocation;
    const options = { namespace: flags.namespace, topology: flags['no-declare'] ? 'none' : 'declare' } as const;
    const note = (message: unknown): void => terminal.note(String(message));
    await withClient(
      invocation,
      options,
      async (_client, { services }) => {
        const { delayer, topology } = services;
        const refusal = await delayer.relay.start();
        if (refusal) throw refusal;
        // Logging starts only now. Otherwise a start-up error would be both logged and reported.
        delayer.relay.isNeeded = true;
        const signalled = untilSignalled();
        terminal.note(`Relaying from ${quote(topology.names.dueQueue)}.`);
        await signalled;
      },
      { relays: true, logger: { log: () => undefined, warn: note, error: note } },
    );
  },
});
