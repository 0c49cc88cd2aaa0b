import { readFileSync } from 'node:fs';
import { pathToFileURL } from 'node:url';
import { expect, test } from '@jest/globals';
import { mustRun } from './processes.js';

const load = async () => JSON.parse((await mustRun(process.execPath, ['test/package/loading.cjs'])).stdout);

/** The build joins the modules, so a part is known by a class of its own. */
function partsIn(urls) {
  const files = urls.filter((url) => url.includes('/dist/esm/') && !url.includes('/node_modules/'));
  const code = files.map((url) => readFileSync(new URL(url), 'utf8')).join('\n');
  const parts = [
    'ContractError',
    'RabbitClient',
    'MemoryServer',
    'MemoryBroker',
    'OutboxRelay',
    'Terminal',
    'Dashboard',
  ];
  return parts.filter((name) => new RegExp(`\\bclass ${name}\\b`).test(code));
}

test('import and require give one copy, which loads neither the command, the outbox nor an optional peer', async () => {
  // In the checkout, where the optional peers are there to be loaded.
  const { isOneCopy, loaded } = await load();
  const unwanted = /\/dist\/cjs\/|croner|@opentelemetry|@nestjs\/(terminus|testing)/;

  expect(isOneCopy).toBe(true);
  expect(partsIn(loaded)).toEqual(['ContractError', 'RabbitClient', 'MemoryServer', 'MemoryBroker']);
  expect(partsIn(['postgres/index', 'cli/warren'].map((name) => pathToFileURL(`dist/esm/${name}.js`).href))).toEqual([
    'OutboxRelay',
    'Terminal',
  ]);
  expect(loaded.filter((url) => unwanted.test(url) && !url.includes('/rxjs/'))).toEqual([]);
});

test.each(['esm', 'cjs'])('the %s build of the dashboard serves its page', async (format) => {
  const program = `
    const { NestFactory } = await import('@nestjs/core');
    const { RabbitModule } = await import('./dist/${format}/index.js');
    const { RabbitDashboardModule } = await import('./dist/${format}/dashboard/index.js');
    const dashboard = RabbitDashboardModule.register({ path: 'queues', authorize: () => ({ user: 'test' }) });
    const root = { module: class {}, imports: [RabbitModule.forRoot({ url: 'memory://' }), dashboard] };
    const app = await NestFactory.create(root, { logger: false });
    await app.listen(0, '127.0.0.1');
    console.log(await (await fetch(await app.getUrl() + '/queues?asset=script')).text());
    await app.close();`;
  const { stdout } = await mustRun(process.execPath, ['--input-type=module', '--eval', program]);

  expect(stdout).toContain('Needs attention');
});

test('the main entry point loads nothing of the memory broker or the test kit', async () => {
  expect(partsIn((await load()).byMain)).toEqual(['ContractError', 'RabbitClient']);
});

test.each(['esm', 'cjs'])('no declaration that the %s entry points reach holds an any', async (format) => {
  const entries = ['index', 'contracts/index', 'dashboard/index', 'postgres/index', 'testing/index'].map(
    (entry) => `dist/${format}/${entry}.d.ts`,
  );
  const { stdout } = await mustRun(process.execPath, ['test/package/find-any.js', ...entries]);
  const { files, found } = JSON.parse(stdout);

  expect(files).toContainEqual(expect.stringContaining('runtime/client.d.ts'));
  expect(found).toEqual([]);
});

test('the contracts entry point loads no other package', async () => {
  const { byContracts } = await load();

  expect(partsIn(byContracts)).toEqual(['ContractError']);
  expect(byContracts.filter((url) => url.includes('/node_modules/'))).toEqual([]);
});
