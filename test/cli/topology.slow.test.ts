import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer, type AddressInfo } from 'node:net';
import { expect, test } from '@jest/globals';
import { toDefinitions } from '../../lib/cli/definitions.js';
import { toMermaid } from '../../lib/cli/mermaid.js';
import { GeneratedNames } from '../../lib/message/stored-format.js';
import { Plan } from '../../lib/topology/plan/plan-topology.js';
import { expectDemo } from '../package/demo.js';
import { createUser, importDefinitions, listExchanges, listQueues } from '../support/rabbit/node.js';
import { newest } from '../support/rabbit/suites.js';
import { describeOnBrokers } from '../support/world.js';
import { warrenProcess } from './warren.js';

const SHOP = 'sample/dist/shop.module.js';
const AWKWARD = 'test/cli/fixtures/awkward.js';
const names = new GeneratedNames('warren');
const namesIn = (items) => items.map(({ name }) => name);

async function definitionsOf(module: string, flags: string[] = [], env = {}) {
  const { stdout } = await warrenProcess(['topology', module, '--format', 'definitions', ...flags], env);
  return JSON.parse(stdout);
}

test("the sample's diagram needs no broker, and shows its bindings and dead-letter queues", async () => {
  const { code, stdout } = await warrenProcess(['topology', SHOP]);
  const idOf = (name: string) => stdout.match(new RegExp(`(\\w+)[({[]+"${name}["<]`))![1];

  expect(code).toBe(0);
  expect(stdout).toMatch(/^flowchart LR\n/);
  expect(stdout).toContain(`${idOf('shop')} -->|"payment.requested"| ${idOf('payments')}\n`);
  expect(stdout).toContain(`${idOf('payments')} -.->|"dead letters"| ${idOf('payments.dlq')}\n`);
  expect(stdout).not.toContain('warren.v1');
});

test("the README's diagram is the sample's", async () => {
  const { stdout } = await warrenProcess(['topology', SHOP]);

  expect(readFileSync('README.md', 'utf8')).toContain(`\`\`\`mermaid\n${stdout}\`\`\``);
});

function planTopology(needs, generatedNames) {
  const plan = new Plan(generatedNames);
  plan.add(needs);
  return plan.index.snapshot();
}

test('a diagram leads failures to the queue that @DeadLetter names', () => {
  const plan = planTopology(
    [{ origin: 'test', queues: [{ name: 'sms' }, { name: 'failed', role: 'dead-letter' }] }],
    names,
  );
  const text = toMermaid(plan, names, new Map([['sms', { exchange: '', routingKey: 'failed' }]])).join('\n');
  const idOf = (name: string) => text.match(new RegExp(`(\\w+)\\(\\["${name}"`))![1];

  expect(text).toContain(`${idOf('sms')} -.->|"dead letters"| ${idOf('failed')}`);
  expect(text).toContain(`${idOf('sms')} -.->|"expired or over a limit"| ${idOf('sms.dlq')}`);
});

test('names stay text in a diagram', () => {
  const name = `"]) --> <img> \`*a*\` %% #35; fa:fa-x direction TB www.x.org $$ é😀\x1b[2J`;
  const queue = { name, deadLetterExchange: false as const, bindings: [{ exchange: 'x', routingKey: 'a|b.#' }] };
  const lines = toMermaid(planTopology([{ origin: 'test', queues: [queue] }], names), names);
  const label = /^ {2}q0\(\["((?:[\p{L}\d.-]|#\d+;)+)"\]\)$/u.exec(lines[2]!)![1]!;

  expect(label.replace(/#(\d+);/g, (_, code) => String.fromCodePoint(code))).toBe(name.replace('\x1b', '\\u001b'));
  expect(label).not.toContain('www.');
  expect(lines[3]).toBe('  x0 -->|"a#124;b.#35;"| q0');
});

test('an argument that JSON would change is refused', () => {
  const binding = { source: 'x', destination: 'q', destinationType: 'queue' as const, routingKey: '' };
  const bindings = [{ ...binding, arguments: { key: Buffer.from('a') } }];

  expect(() => toDefinitions({ exchanges: [], queues: [], bindings }, '/')).toThrow('"q" holds bytes');
});

test('loading an application opens no connection, runs no hook and leaves the output clean', async () => {
  let connections = 0;
  const server = createServer((socket) => (connections++, socket.destroy())).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const env = { AMQP_URL: `amqp://127.0.0.1:${(server.address() as AddressInfo).port}` };
  const { code, stdout, stderr } = await warrenProcess(
    ['topology', AWKWARD, '--json', '--delays', 'known', '--vhost', 'v'],
    env,
  );
  server.close();

  expect({ code, connections }).toEqual({ code: 0, connections: 0 });
  expect(JSON.parse(stdout)).toMatchObject({
    exchanges: [],
    queues: ['own.parked', 'own.v2.due', 'own.v2.delay.1000ms', 'own.v2.crashes'].map((name) => ({ name, vhost: 'v' })),
    policies: [{ name: 'warren-shield:own', vhost: 'v' }],
    bindings: [],
  });
  expect(stderr).toMatch(/printed while loading\n.*--connection.\nExclusive queues are left out/);
  expect(stderr).not.toContain('a hook ran');
});

test('--connection and --export choose what to plan', async () => {
  const { queues } = await definitionsOf(AWKWARD, ['--connection', 'audit', '--delays', 'known']);

  expect(namesIn(queues).sort()).toEqual([
    'trail',
    'trail.dlq',
    'warren.parked',
    'warren.v2.delay.1000ms',
    'warren.v2.due',
  ]);
  expect(await warrenProcess(['topology', AWKWARD, '--export', 'EmptyModule'])).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('does not import RabbitModule.forRoot'),
  });
});

test('the definitions hold the queues that count crashes and a rate limit, and shield them', async () => {
  const CONSUMER = JSON.stringify({ queue: 'q', rateLimit: { max: 5, per: '1s' } });
  const { queues, policies } = await definitionsOf('test/cli/fixtures/one-queue.js', ['--delays', 'known'], {
    CONSUMER,
  });
  const shielded = namesIn(queues).filter((name) => policies.some(({ pattern }) => new RegExp(pattern).test(name)));

  expect(shielded).toEqual(expect.arrayContaining([names.crashes, names.rateQueue('q', 5, 1000)]));
  expect(shielded).not.toContain('q');
});

describeOnBrokers(
  'warren topology',
  (world) => {
    const check = async (url: string, flags: string[] = [], env = {}) => {
      const { code, stdout } = await warrenProcess(['topology', SHOP, '--check', '--url', url, ...flags], env);
      return { code, stdout };
    };

    test('the sample runs on imported definitions, as a user who may not configure', async () => {
      // Only the whole ladder has the queues for the demo's 5 s, where the module says 30 minutes.
      const isNewest = newest(world.version);
      const definitions = await (isNewest
        ? definitionsOf(SHOP)
        : definitionsOf(SHOP, ['--delays', 'known'], { ORDER_EXPIRY: '5s' }));
      await importDefinitions(world.vhost, definitions);
      const user = await createUser(world.node, { vhost: world.vhost, configure: '^$' });
      world.onClose(() => user.delete());

      await expectDemo({ AMQP_URL: user.url, AMQP_TOPOLOGY: isNewest ? 'verify' : 'none' });
      expect(namesIn(await listQueues(world.vhost)).sort()).toEqual(namesIn(definitions.queues).sort());
      expect(await check(world.vhost.url, ['--delays', isNewest ? 'all' : 'known'], { ORDER_EXPIRY: '5s' })).toEqual({
        code: 0,
        stdout: expect.stringMatching(
          /^0 problems in .*\nNot checked: \d+ bindings, because AMQP cannot list bindings/,
        ),
      });
    }, 60_000);

    test('--check names what is missing or differs, and changes nothing', async () => {
      await world.declareQueue('warren.v2.delay.1000ms', { 'x-message-ttl': 1 });
      const before = namesIn(await listExchanges(world.vhost));
      const { code, stdout } = await check(world.vhost.url, ['--json']);

      expect(code).toBe(4);
      expect(JSON.parse(stdout).problems).toEqual(
        expect.arrayContaining([
          expect.stringContaining('Exchange "shop" does not exist'),
          expect.stringContaining('Queue "payments.dlq" does not exist'),
          expect.stringContaining('Queue "warren.v2.delay.1000ms" exists with'),
        ]),
      );
      expect(stdout).not.toContain('guest:guest');
      expect(namesIn(await listQueues(world.vhost))).toEqual(['warren.v2.delay.1000ms']);
      expect(namesIn(await listExchanges(world.vhost))).toEqual(before);
    });

    test("--check logs in with the module's credentials, unless it is given a login", async () => {
      const url = new URL(world.vhost.url);
      const env = { LOGIN_NAME: url.username, LOGIN_PASSWORD: url.password };
      url.password = 'wrong';
      const argv = ['topology', 'test/cli/fixtures/with-credentials.js', '--check', '--wait', '1s'];

      expect(await warrenProcess(argv, { ...env, AMQP_URL: '', BROKER_URL: url.href })).toMatchObject({
        code: 4,
        stdout: expect.stringContaining('Queue "orders" does not exist'),
      });
      expect(
        await warrenProcess([...argv, '--url', world.vhost.url], { ...env, LOGIN_PASSWORD: 'wrong' }),
      ).toMatchObject({ code: 4 });
    });

    test('--check does not pass an empty broker for a user who may not look', async () => {
      const user = await createUser(world.node, { vhost: world.vhost, configure: '^$', read: '^$', write: '^$' });
      world.onClose(() => user.delete());

      expect(await check(user.url)).toMatchObject({ code: 4 });
    });
  },
  { only: ({ node }) => Boolean(node) },
);
