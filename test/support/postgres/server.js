// A private PostgreSQL, and a PgBouncer in front of it, on free loopback ports.
import { execFile, execFileSync } from 'node:child_process';
import { existsSync, readdirSync } from 'node:fs';
import { chown, readFile, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import pg from 'pg';
import { createOwnedFolder, spawnOwned } from '../rabbit/owned.js';
import { LOOPBACK, reservePorts } from '../rabbit/ports.js';
import { startProxy } from '../rabbit/proxy.js';

const VERSIONS = '/usr/lib/postgresql';
const PGBOUNCER = '/usr/sbin/pgbouncer';
const START_TIMEOUT_MS = 60_000;

const bin = (existsSync(VERSIONS) ? readdirSync(VERSIONS) : [])
  .sort((a, b) => b - a)
  .map((version) => join(VERSIONS, version, 'bin'))
  .find((folder) => existsSync(join(folder, 'initdb')));

export const hasPostgres = bin !== undefined && existsSync(PGBOUNCER);
export const REMEDY = 'run apt-get install postgresql pgbouncer';

/** PostgreSQL refuses to run as root. */
function owner() {
  const idOf = (flag) => Number(execFileSync('id', [flag, 'postgres']));
  return process.getuid() === 0 ? { uid: idOf('-u'), gid: idOf('-g') } : {};
}

export async function query(url, text, values) {
  const client = new pg.Client(url).on('error', () => {});
  await client.connect();
  return (await client.query(text, values).finally(() => client.end())).rows;
}

/** Starts again a server that gives up, as PostgreSQL does while the processes of a killed one are still ending. */
async function serve(command, options, url) {
  let server;
  for (const deadline = Date.now() + START_TIMEOUT_MS; ; await sleep(25)) {
    if (!server?.isRunning()) server = spawnOwned(command, options);
    try {
      await query(url, 'select 1');
      return server;
    } catch (cause) {
      if (Date.now() > deadline) throw new Error(`${command[0]} did not start:\n${server.output()}`, { cause });
    }
  }
}

const run = (program, args, options) => promisify(execFile)(join(bin, program), args, options);

/** `durable: false` skips fsync, which only a crash of the machine would show. */
export function startPostgres({ durable = false } = {}) {
  const settings = ['-U', 'postgres', '-A', 'trust', '-E', 'UTF8', '--no-locale', '--no-sync'];
  return startServer(durable, (data, options) => run('initdb', ['-D', data, ...settings], options));
}

/** A copy of the server on `port` that follows it asynchronously. */
async function startStandby(port, durable) {
  const stream = await startProxy(port);
  const source = ['-h', LOOPBACK, '-p', String(stream.port), '-U', 'postgres'];
  const settings = ['--write-recovery-conf', '--checkpoint=fast', '--no-sync', '--no-manifest'];
  const copy = (data, options) => run('pg_basebackup', ['-D', data, ...source, ...settings], options);
  const standby = await startServer(durable, copy).catch((error) => stream.close().then(() => Promise.reject(error)));
  return {
    ...standby,
    /** From now on, nothing that the primary commits arrives. */
    lag: () => stream.freeze(),
    async promote() {
      stream.refuse();
      stream.cut();
      const [{ pg_promote: isPromoted }] = await query(standby.url, 'select pg_promote()');
      if (!isPromoted) throw new Error('The standby was not promoted.');
    },
    dispose: () => Promise.all([stream.close(), standby.dispose()]),
  };
}

/** `initialize` fills the data folder. */
async function startServer(durable, initialize) {
  if (!hasPostgres) throw new Error(`PostgreSQL or PgBouncer is not installed: ${REMEDY}.`);
  const folder = await createOwnedFolder(join(tmpdir(), 'warren-postgres-'));
  const options = { ...owner(), cwd: folder.path };
  if (options.uid) await chown(folder.path, options.uid, options.gid);
  const data = join(folder.path, 'data');
  await initialize(data, options);

  const { ports, release } = await reservePorts();
  const [port, bouncerPort] = ports;
  const urlOf = (database, { user = 'postgres', through = port } = {}) =>
    `postgres://${user}@${LOOPBACK}:${through}/${database}`;
  const url = urlOf('postgres');
  const command = [join(bin, 'postgres'), '-D', data, '-h', LOOPBACK, '-p', String(port), '-k', folder.path];
  let server;
  let bouncer;
  let databases = 0;

  const postgres = {
    port,
    url,
    urlOf,
    async start() {
      server = await serve([...command, '-c', `fsync=${durable}`], options, url);
    },
    /** Cuts the sessions and writes a checkpoint. */
    stop: () => server.end('SIGINT'),
    /** Ends every process of the server at once. The next start recovers from the log. */
    async kill() {
      const children = await readFile(`/proc/${server.pid}/task/${server.pid}/children`, 'utf8');
      const ended = server.end('SIGKILL');
      for (const pid of children.match(/\d+/g) ?? []) {
        try {
          process.kill(Number(pid), 'SIGKILL');
        } catch (error) {
          if (error.code !== 'ESRCH') throw error;
        }
      }
      await ended;
    },
    startStandby: () => startStandby(port, durable),
    /** Resolves to the name of an empty database. */
    async createDatabase() {
      const name = `test_${++databases}`;
      await query(url, `create database ${name}`);
      return name;
    },
    /** Resolves to the port of a PgBouncer in transaction mode, which hands out its few sessions in turn. */
    async startBouncer() {
      const file = join(folder.path, 'pgbouncer.ini');
      const lines = [
        '[databases]',
        `* = host=${LOOPBACK} port=${port} user=postgres`,
        '[pgbouncer]',
        `listen_addr = ${LOOPBACK}`,
        `listen_port = ${bouncerPort}`,
        'unix_socket_dir =',
        'auth_type = any',
        'pool_mode = transaction',
        'default_pool_size = 4',
        'server_round_robin = 1',
        'server_reset_query_always = 1',
      ];
      await writeFile(file, lines.join('\n') + '\n');
      bouncer ??= await serve([PGBOUNCER, file], options, urlOf('postgres', { through: bouncerPort }));
      return bouncerPort;
    },
    async dispose() {
      await bouncer?.end('SIGKILL');
      await server?.end('SIGQUIT');
      await release();
      await folder.remove();
    },
  };
  await postgres.start();
  return postgres;
}
