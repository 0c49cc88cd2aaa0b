import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { connect, type AddressInfo } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { createServer } from 'node:tls';
import { expect, test } from '@jest/globals';
import { createCertificates } from '../support/rabbit/certificates.js';
import { newest } from '../support/rabbit/suites.js';
import { describeOnBrokers } from '../support/world.js';
import { warren } from './warren.js';

const COMMANDS = [
  'status',
  'doctor',
  'queue move',
  'queue unbind',
  'dlq list',
  'dlq show',
  'dlq replay',
  'dlq purge',
  'publish',
  'call',
  'topology',
];

test('--help names every command and exit code, and --version the package', async () => {
  const { code, stdout } = await warren(['--help']);

  expect(code).toBe(0);
  for (const command of COMMANDS) expect(stdout).toMatch(new RegExp(`^  ${command} [<[]`, 'm'));
  expect(stdout).toMatch(/Exit codes:\n( {2}\d .*\n){8}/);
  expect((await warren(['--version'])).stdout.trim()).toBe(JSON.parse(readFileSync('package.json', 'utf8')).version);
});

test.each(COMMANDS)('the manual has every option of %s', async (command) => {
  const manual = readFileSync('docs/cli.md', 'utf8');
  const { stdout } = await warren([...command.split(' '), '-h']);
  const flags = stdout.match(/(?<=^ {2}(-\w, | {4}))--[\w-]+/gm)!;

  expect(flags).toContain('--json');
  expect(flags.filter((flag) => !manual.includes(`\`${flag}`))).toEqual([]);
});

test.each([
  ['', 'Name a command'],
  ['dlq burn q', 'There is no command "dlq burn"'],
  ['dlq list', '<queue> is missing'],
  ['dlq list a b', 'Too many arguments'],
  ['dlq list q --colour', "Unknown option '--colour'"],
  ['dlq list q --limit many', '--limit must be a whole number'],
  ['dlq list q --older-than soon', '--older-than must be'],
  ['dlq list q', 'Give --url, or set AMQP_URL'],
  ['dlq list q --url memory://', 'cannot reach it'],
  ['dlq list q --url http://host', 'A broker URL must look like'],
  ['dlq purge q', 'Give --yes'],
  ['dlq purge q --yes --older-than 30', '--older-than needs a unit'],
  ['publish q 1 --delay 5', '--delay needs a unit'],
  ['dlq purge q --yes --error=', '--error is empty'],
  ['dlq purge q --yes --id a --id b', '--id is given more than once'],
  ['dlq purge q --yes --header tenant', 'name=text'],
  ['status', 'Give a compiled module, or --management'],
  ['status --management amqp://127.0.0.1', '--management must look like'],
  ['status --management http://127.0.0.1 --url amqp://127.0.0.1/a --vhost b', '--vhost differs'],
  ['doctor', 'Give --management'],
  ['queue', 'Name a command'],
  ['queue move a', '<to> is missing'],
  ['queue move a a', 'two different queues'],
  ['queue move warren.v2.due a', 'Only a relay'],
  ['queue unbind q', 'or give --all'],
  ['queue unbind q --all --key k', 'or give --all alone'],
  ['queue unbind q --exchange e', 'AMQP cannot list bindings'],
  ['publish q', 'There is no body'],
  ['publish q {id:7}', 'not valid JSON'],
  ['publish q 1 --file f', 'not both'],
  ['publish q --file no-such-file', '--file cannot be read'],
  ['publish q 1 -H plain', 'name=text'],
  ['topology no-such-file', 'There is no file'],
  ['topology sample/shop.module.ts', 'Give the compiled module'],
  ['topology m --format dot', 'mermaid or definitions'],
])('"warren %s" exits with 2 and says: %s', async (line, problem) => {
  expect(await warren(line.split(' ').filter(Boolean))).toEqual({
    code: 2,
    stdout: '',
    stderr: expect.stringContaining(problem),
  });
});

test('with --json, an error is JSON too', async () => {
  const { stderr } = await warren(['--json', 'dlq', 'list']);

  expect(JSON.parse(stderr)).toEqual({ error: { code: 'CONFIGURATION', message: '<queue> is missing.' } });
});

test.each(['URL', 'topology URL', 'topology URL --json', 'publish q --file URL', 'dlq list q --older-than URL'])(
  'a URL in the wrong place does not show its password: warren %s',
  async (line) => {
    const { stderr } = await warren(line.replace('URL', 'amqp://me:s3cr@t@127.0.0.1').split(' '));

    expect(stderr).toContain(line.includes('--older-than') ? 'got a connection string' : 'me:***@127.0.0.1');
    expect(stderr).not.toContain('s3cr');
  },
);

describeOnBrokers(
  'connecting',
  (world) => {
    test('a refused login exits with 3 and shows no password; --url wins over AMQP_URL', async () => {
      const wrong = world.vhost.url.replace('guest:guest', 'guest:s3cret');
      const { code, stderr } = await warren(['dlq', 'list', 'q', '--url', wrong], { url: world.vhost.url });

      expect({ code, stderr }).toEqual({ code: 3, stderr: expect.stringContaining('Check the user, password') });
      expect(stderr).not.toContain('s3cret');
    });

    test('the --tls options reach a broker that has a private CA and wants a client certificate', async () => {
      const { ca, server, client } = await createCertificates();
      const front = createServer({ ...server, ca, requestCert: true }, (socket) =>
        pipeline(socket, connect(world.node.port, '127.0.0.1'), socket, () => {}),
      ).listen(0, '127.0.0.1');
      await once(front, 'listening');
      const folder = mkdtempSync(join(tmpdir(), 'warren-tls-'));
      world.onClose(() => (front.close(), rmSync(folder, { recursive: true })));
      const flags = Object.entries({ ca, ...client }).flatMap(([name, pem]) => {
        writeFileSync(join(folder, name), pem);
        return [`--tls-${name}`, join(folder, name)];
      });
      const url = `amqps://guest:guest@127.0.0.1:${(front.address() as AddressInfo).port}/${world.vhost.name}`;
      await world.declareQueue('q');

      expect(await warren(['publish', 'q', '1'], { url })).toMatchObject({ code: 3 });
      expect(await warren(['publish', 'q', '1', ...flags], { url })).toMatchObject({ code: 0 });
      await world.expectDepth('q', 1);
    });

    test('a broker that is away exits with 3 after --wait', async () => {
      world.goAway();

      expect(
        await warren(['publish', 'q', '1', '--wait', '200ms'], { url: world.connection.url as string }),
      ).toMatchObject({
        code: 3,
        stderr: expect.stringContaining('gave up after 200ms'),
      });
    });
  },
  { only: ({ node }) => node && newest(node.version) },
);
