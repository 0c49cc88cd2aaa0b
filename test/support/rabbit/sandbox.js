// What the nodes of one cluster share: an installation, a folder, an Erlang cookie and a port mapper.
import { randomUUID } from 'node:crypto';
import { writeFile } from 'node:fs/promises';
import { hostname, tmpdir } from 'node:os';
import { join, relative } from 'node:path';
import { findInstallation } from './installations.js';
import { createOwnedFolder, spawnOwned } from './owned.js';
import { LOOPBACK, reservePorts } from './ports.js';

const ERLANG_LOOPBACK = '{127,0,0,1}';

/** The scripts on the PATH are wrappers that switch to the system's user and data. */
export const SCRIPTS = '/usr/lib/rabbitmq/bin';

/** The command and spawn options that run a program in a sandbox. `home` is a path as seen under `root`. */
export function inSandbox({ root, home, epmdPort }, command, env = {}) {
  return {
    command: root === '/' ? command : ['chroot', root, ...command],
    options: {
      cwd: join(root, home),
      env: {
        PATH: '/usr/sbin:/usr/bin:/sbin:/bin',
        LANG: 'C.UTF-8',
        HOME: home,
        ERL_CRASH_DUMP_SECONDS: '0',
        ERL_EPMD_ADDRESS: LOOPBACK,
        ERL_EPMD_PORT: String(epmdPort),
        ERL_INETRC: join(home, 'inetrc'),
        // Unlike RabbitMQ's own variables, this reaches every Erlang VM, including the short-lived ones.
        ERL_FLAGS: `-start_epmd false -kernel inet_dist_use_interface ${ERLANG_LOOPBACK} +sbwt none +sbwtdcpu none +sbwtdio none`,
        // A file that does not exist, in place of the machine's settings.
        RABBITMQ_CONF_ENV_FILE: join(home, 'rabbitmq-env.conf'),
        ...env,
      },
    },
  };
}

export async function createSandbox(requestedVersion) {
  const { root, version, fullVersion } = findInstallation(requestedVersion);
  const folder = await createOwnedFolder(join(root === '/' ? tmpdir() : join(root, 'tmp'), 'warren-rabbit-'));
  const { ports, release } = await reservePorts();
  const location = { root, home: join('/', relative(root, folder.path)), epmdPort: ports[0] };

  await writeFile(join(folder.path, '.erlang.cookie'), randomUUID(), { mode: 0o400 });
  // A node hangs when it cannot resolve the machine's name, and this way it never asks DNS.
  const inetrc = `{host, ${ERLANG_LOOPBACK}, ["localhost", "${hostname()}"]}.\n{lookup, [file]}.\n`;
  await writeFile(join(folder.path, 'inetrc'), inetrc);

  const { command, options } = inSandbox(location, ['epmd']);
  const epmd = spawnOwned(command, options);

  return {
    version,
    fullVersion,
    location,
    async dispose() {
      await epmd.end('SIGKILL');
      await Promise.all([folder.remove(), release()]);
    },
  };
}
