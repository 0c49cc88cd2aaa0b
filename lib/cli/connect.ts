import { readFile } from 'node:fs/promises';
import { Module, type LoggerService } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { layered } from '../util/checks.js';
import { toMilliseconds } from '../util/duration.js';
import { messageOf } from '../util/errors.js';
import { tokenOf } from '../runtime/tokens.js';
import { RabbitClient } from '../runtime/client.js';
import type { RabbitModuleOptions } from '../runtime/module-options.js';
import { RabbitModule } from '../nest/module/rabbit.module.js';
import type { Runtime } from '../runtime/runtime.js';
import { misuse, type Flags, type Invocation } from './command.js';

export const CONNECTION_FLAGS = {
  url: { value: 'url', help: 'the broker; AMQP_URL by default' },
  wait: { value: 'duration', help: 'how long to try to connect; 5s by default' },
  'tls-ca': { value: 'file', help: 'the certificate authority to trust, for amqps://' },
  'tls-cert': { value: 'file', help: 'a client certificate' },
  'tls-key': { value: 'file', help: "the client certificate's key" },
} satisfies Flags;

export const NAMESPACE_FLAG = {
  namespace: { value: 'name', help: "the application's namespace option; warren by default" },
} satisfies Flags;

type Connecting = Pick<Invocation<typeof CONNECTION_FLAGS>, 'flags' | 'terminal'>;

export function readGivenFile(path: string, flag: string): Promise<Buffer> {
  return readFile(path).catch((error: unknown) => misuse(`--${flag} cannot be read: ${messageOf(error)}`));
}

/** The broker that the command line, the environment or else `base` names. It may name none. */
export async function brokerOptions(
  { flags, terminal }: Connecting,
  base: RabbitModuleOptions,
): Promise<RabbitModuleOptions> {
  const url = flags.url ?? (terminal.surroundings.env.AMQP_URL || base.url || '');
  const urls = [url].flat().filter((each) => each !== '');
  if (urls.some((each) => /^memory:/i.test(each)))
    misuse('A memory broker lives inside one process, so this command cannot reach it. Give an amqp:// URL.');

  const pem = async (flag: 'tls-ca' | 'tls-cert' | 'tls-key'): Promise<Buffer | undefined> =>
    flags[flag] === undefined ? undefined : readGivenFile(flags[flag], flag);
  const files = { ca: await pem('tls-ca'), cert: await pem('tls-cert'), key: await pem('tls-key') };
  // Credentials given to the command take precedence over the module's.
  const hasOwnLogin = url !== base.url && urls.some((each) => each.includes('@'));
  return {
    ...base,
    credentials: hasOwnLogin ? undefined : base.credentials,
    url: urls.length === 0 ? undefined : url,
    tls: Object.values(files).some(Boolean) ? layered(base.tls, files) : base.tls,
    connectionName: 'warren',
    startup: { wait: toMilliseconds(flags.wait ?? '5s', '--wait') },
  };
}

@Module({})
class CommandModule {}

/** Runs `work` in an application that has a connection and nothing else. */
export async function withClient<T>(
  invocation: Connecting,
  base: RabbitModuleOptions,
  work: (client: RabbitClient, runtime: Runtime) => Promise<T>,
  { relays = false, logger }: { relays?: boolean; logger?: LoggerService } = {},
): Promise<T> {
  const noRelays = {
    provide: 'no relays',
    inject: [tokenOf('Runtime')],
    // Every application relays the delayed messages that are due, but a read-only command must not move any.
    useFactory: ({ services }: Runtime) => services.delayer.relay.stop(),
  };
  const options = await brokerOptions(invocation, base);
  if (!options.url) misuse('There is no broker to connect to. Give --url, or set AMQP_URL.');
  const imports = [RabbitModule.forRoot(options)];
  const app = await NestFactory.createApplicationContext(
    { module: CommandModule, imports, providers: relays ? [] : [noRelays] },
    { logger: logger ?? false, abortOnError: false },
  );
  try {
    return await work(app.get(RabbitClient), app.get<Runtime>(tokenOf('Runtime')));
  } finally {
    await app.close();
  }
}
