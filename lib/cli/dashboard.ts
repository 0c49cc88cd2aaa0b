import { createHash, randomBytes, timingSafeEqual } from 'node:crypto';
import { once } from 'node:events';
import { createServer, type IncomingMessage } from 'node:http';
import type { AddressInfo } from 'node:net';
import { Dashboard } from '../dashboard/dashboard.js';
import type { Subject } from '../dashboard/monitor.js';
import type { Runtime } from '../runtime/runtime.js';
import { messageOf } from '../util/errors.js';
import { defineCommand, misuse, wholeNumber, type Flags, type Invocation } from './command.js';
import { brokerOptions, NAMESPACE_FLAG, withClient } from './connect.js';
import { withApplication } from './load-application.js';
import { untilSignalled } from './relay.js';
import { managementOf, SURVEY_FLAGS } from './sources.js';

const FLAGS = {
  port: { value: 'n', help: 'the port on 127.0.0.1; a free one by default' },
  write: { help: 'allow replaying, editing and discarding; it is read-only by default' },
  ...NAMESPACE_FLAG,
  ...SURVEY_FLAGS,
} satisfies Flags;

const hashOf = (text: string): Buffer => createHash('sha256').update(text).digest();

/**
 * Guards against DNS rebinding: another site can point its own name at loopback, but the browser then sends that name
 * as the host.
 */
function isAllowed({ headers, url = '' }: IncomingMessage, token: string): boolean {
  const given = /^\/([^/?]*)/.exec(url)?.[1] ?? '';
  return /^(127\.0\.0\.1|localhost)(:\d+)?$/.test(headers.host ?? '') && timingSafeEqual(hashOf(given), hashOf(token));
}

async function serve({ flags, terminal }: Invocation<typeof FLAGS>, port: number, subject: Subject): Promise<void> {
  const note = (message: string): void => terminal.note(message);
  const subjects = new Map([[subject.application?.name ?? '', subject]]);
  const dashboard = new Dashboard(subjects, { log: note, warn: note, error: note });
  // The token goes in the path, because a cookie would also be sent to every other server on loopback.
  const token = randomBytes(24).toString('base64url');
  const { USER, USERNAME } = terminal.surroundings.env;
  const access = { user: USER || USERNAME || 'operator', canWrite: flags.write };

  const server = createServer((request, response) => {
    dashboard
      .handle({ request, response, access: isAllowed(request, token) ? access : undefined })
      .catch((error: unknown) => {
        note(messageOf(error));
        response.destroy();
      });
  });
  await once(server.listen(port, '127.0.0.1'), 'listening').catch((error: unknown) =>
    misuse(`Cannot listen on port ${port}: ${messageOf(error)}`),
  );
  const signalled = untilSignalled();
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}/${token}/`;
  terminal.result({ url }, () => [url]);
  terminal.note(
    `The address holds a secret token. ${flags.write ? '' : 'The page is read-only without --write. '}Stop it with Ctrl+C.`,
  );
  await signalled;
  server.close().closeAllConnections();
  dashboard.close();
}

export const dashboard = defineCommand({
  name: 'dashboard',
  operands: ['[module]'],
  summary: 'Serve the dashboard on loopback, until it is stopped.',
  flags: FLAGS,
  run(invocation) {
    const { subject, flags } = invocation;
    if (subject === '' && flags.management === undefined)
      misuse('AMQP cannot list queues. Give a compiled module, or --management with the URL of the management API.');
    const port = wholeNumber(flags.port, 'port') ?? 0;
    if (port > 65_535) misuse('--port must be at most 65535.');

    const connect = async (application?: Runtime): Promise<void> => {
      const { url, tls, credentials, codecs, limits, namespace = flags.namespace } = application?.options ?? {};
      const broker = await brokerOptions(invocation, { url, tls, credentials, codecs, limits, namespace });
      const management = flags.management === undefined ? undefined : managementOf(flags, broker);
      // The provider that --without leaves out is usually the database.
      const skipsOutbox = Boolean(flags.without);
      await withClient(invocation, broker, (_client, runtime) =>
        serve(invocation, port, { runtime, application, management, skipsOutbox }),
      );
    };
    return subject === '' ? connect() : withApplication(invocation, connect);
  },
});
