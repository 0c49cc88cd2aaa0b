// A newcomer's first steps: "nest new", the README, and the guide to testing.
import { mkdir, mkdtemp, readFile, rm, writeFile } from 'node:fs/promises';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { delimiter, join } from 'node:path';
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { mustRun, ROOT, startProcess } from '../../package/processes.js';
import { copyRepository, LONG, pack } from '../../package/project.js';
import { createVhost, startNode } from '../../support/rabbit/node.js';
import { close, listen, LOOPBACK, reservePorts } from '../../support/rabbit/ports.js';
import { until } from '../../support/waiting.js';
import { ATTACH, COMPILER_FLAGS, edited, EXAMPLE, GUIDE_TEST, INSTALL } from './manual.js';

const OLDER_NEST = '11.1.18';
const PROJECTS = [
  { name: 'newest', cli: 'latest', runner: 'vitest', locked: [] },
  {
    name: 'older',
    cli: '11',
    runner: 'jest',
    locked: [
      ...['common', 'core', 'platform-express', 'testing'].map((name) => `@nestjs/${name}@${OLDER_NEST}`),
      'reflect-metadata@0.1',
    ],
  },
];

const NPM = { npm_config_audit: 'false', npm_config_fund: 'false', npm_config_update_notifier: 'false' };
/** Stands in for the service that a new project reports its telemetry to. */
const collector = createServer((request, response) => request.resume().on('end', () => response.end('{}')));

let folder: string;
let node: Awaited<ReturnType<typeof startNode>>;
let PATH: string;
let offline: Record<string, string>;

/** Only npm itself runs, so only the registry is asked. */
const install = (cwd: string, command: string) =>
  mustRun('sh', ['-ec', command], { cwd, timeout: LONG, env: { ...NPM, PATH, npm_config_ignore_scripts: 'true' } });

const run = (cwd: string, command: string, ...args: string[]) =>
  mustRun(command, args, { cwd, timeout: LONG, env: offline });

/** The newest CLI and vitest need a later Node than the library does. */
async function installNode() {
  const cwd = join(folder, 'node');
  await mkdir(cwd);
  await mustRun('npm', ['install', '--prefix', '.', '--prefer-offline', 'node@24'], { cwd, timeout: LONG, env: NPM });
}

async function scaffold({ name, cli, locked }: (typeof PROJECTS)[number], tarball: Promise<string>, hasNode) {
  const [tools, cwd] = [join(folder, `${name}-cli`), join(folder, name)];
  await mkdir(tools);
  await Promise.all([install(tools, `npm install --prefix . @nestjs/cli@${cli}`), hasNode]);
  await run(folder, join(tools, 'node_modules/.bin/nest'), 'new', name, '--skip-git', '--skip-install', '-p', 'npm');
  await install(cwd, `npm install --prefer-offline ${locked.join(' ')}`);
  await install(cwd, edited(INSTALL, 'install nestjs-warren', `install ${await tarball}`));
}

beforeAll(async () => {
  folder = await mkdtemp(join(tmpdir(), 'warren-new-project-'));
  await listen(collector, 0);
  PATH = `${join(folder, 'node/node_modules/.bin')}${delimiter}${process.env.PATH}`;
  offline = {
    ...NPM,
    PATH,
    NODE_OPTIONS: `--require ${JSON.stringify(join(ROOT, 'test/versions/new-project/loopback-only.cjs'))}`,
    REFUSED_HOSTS: join(folder, 'refused-hosts'),
    OBSERVE_ENDPOINT: `http://${LOOPBACK}:${(collector.address() as { port: number }).port}`,
  };
  await writeFile(offline.REFUSED_HOSTS, '');

  const repository = join(folder, 'repository');
  const tarball = copyRepository(repository).then(() => pack(repository));
  const hasNode = installNode();
  const steps = await Promise.allSettled([
    tarball,
    hasNode,
    startNode({ management: true }).then((started) => (node = started)),
    ...PROJECTS.map((project) => scaffold(project, tarball, hasNode)),
  ]);
  for (const step of steps) if (step.status === 'rejected') throw step.reason;
}, 2 * LONG);

afterAll(async () => {
  await Promise.all([node?.dispose(), close(collector)]);
  await rm(folder, { recursive: true, force: true });
}, LONG);

const slowTest = (name: string, body: () => Promise<void>) => test(name, body, LONG);

describe.each(PROJECTS)('in the project that @nestjs/cli@$cli writes', ({ name, runner }) => {
  let cwd: string;
  let url: string;
  const source = (file: string) => join(cwd, 'src', file);
  const edit = async (file: string, change: (text: string) => string) =>
    writeFile(source(file), change(await readFile(source(file), 'utf8')));

  beforeAll(async () => {
    cwd = join(folder, name);
    ({ url } = await createVhost(node));
    const example = edited(EXAMPLE, "url: 'memory://'", `url: '${url}'`);
    await writeFile(source('example.ts'), example);
    await writeFile(source('guide.spec.ts'), GUIDE_TEST);

    // The example's module also joins the project's own HTTP application.
    await writeFile(source('orders.ts'), edited(example, /class AppModule \{\}.*/s, 'export class OrdersModule {}\n'));
    await edit('app.module.ts', (text) => {
      const withModule = edited(text, 'imports: [', 'imports: [OrdersModule, ');
      return `import { OrdersModule } from './orders.js';\n${withModule}`;
    });
    await edit('main.ts', (text) => {
      const start = `${ATTACH};\nawait app.startAllMicroservices();\nawait app.listen($1, '${LOOPBACK}');`;
      return `import { rabbitTransport } from 'nestjs-warren';\n${edited(text, /await app\.listen\((.+)\);/, start)}`;
    });
    await run(cwd, 'npm', 'run', 'build');
  }, LONG);

  slowTest("the README's example runs on RabbitMQ", async () => {
    const { stdout } = await run(cwd, 'node', 'dist/example.js');

    expect(stdout).toContain('charged order 7');
    expect(stdout).toContain("reserved: 'tea'");
  });

  slowTest('the application starts with the transport attached, and serves both HTTP and messages', async () => {
    const { ports, release } = await reservePorts();
    const env = { ...offline, PORT: String(ports[0]) };
    const { child, output, ended } = startProcess('node', ['dist/main.js'], { cwd, env, timeout: LONG });
    const warren = (...args: string[]) => run(cwd, 'node_modules/.bin/warren', ...args, '--url', url);
    const greeting = async () => (await fetch(`http://${LOOPBACK}:${ports[0]}`)).text();
    try {
      await until(async () => child.exitCode !== null || (await greeting()), 120_000);
      expect({ exitCode: child.exitCode, ...output }).toMatchObject({ exitCode: null });
      expect(await greeting()).toBe('Hello World!');

      await warren('publish', 'order.created', '{"id":8}', '--exchange', 'orders');
      await until(() => expect(output.stdout).toContain('charged order 8'), 60_000);
      const reply = await warren('call', 'stock.reserve', '{"sku":"jam"}', '--timeout', '1m');
      expect(JSON.parse(reply.stdout)).toEqual({ reserved: 'jam' });
    } finally {
      child.kill('SIGKILL');
      await Promise.all([ended, release()]);
    }
  });

  slowTest(`the guide's test passes under ${runner}, beside the project's own`, async () => {
    // The default of five seconds is too near to a cold start on a busy machine.
    const { stdout, stderr } = await run(cwd, 'npm', 'test', '--', '--testTimeout=60000');

    expect(JSON.parse(await readFile(join(cwd, 'package.json'), 'utf8')).scripts.test).toContain(runner);
    expect(stdout + stderr).toMatch(/Tests:? +2 passed/);
  });
});

slowTest("the README's example compiles under plain tsc, with the settings of tsc --init", async () => {
  const cwd = join(folder, 'newest/plain');
  const tsc = (...args: string[]) => run(cwd, '../node_modules/.bin/tsc', ...args);
  await mkdir(cwd);
  await writeFile(join(cwd, 'example.ts'), EXAMPLE);
  await tsc('--init');
  await tsc(...COMPILER_FLAGS);

  expect((await run(cwd, 'node', 'example.js')).stdout).toContain('charged order 7');
});

test("the README's install line leaves a locked Nest as it is, and adds no newer part of it", async () => {
  const { packages } = JSON.parse(await readFile(join(folder, 'older/package-lock.json'), 'utf8'));
  const versionOf = (name: string) => packages[`node_modules/${name}`].version;

  for (const name of ['common', 'core', 'microservices']) expect(versionOf(`@nestjs/${name}`)).toBe(OLDER_NEST);
  expect(versionOf('reflect-metadata')).toMatch(/^0\.1\./);
});

test('nothing tried to reach another machine', async () => {
  expect(await readFile(offline.REFUSED_HOSTS, 'utf8')).toBe('');
});
