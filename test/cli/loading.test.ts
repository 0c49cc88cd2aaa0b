import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect, test } from '@jest/globals';
import { warren, warrenProcess } from './warren.js';

describe('an application with a database', () => {
  const load = (...flags: string[]) =>
    warrenProcess(['topology', 'test/cli/fixtures/with-database.js', '--json', '--delays', 'known', ...flags]);
  const queuesIn = (stdout: string) => JSON.parse(stdout).queues.map(({ name }) => name);
  const CONFIGURED = expect.arrayContaining(['configured', 'configured.dlq', 'owned', 'loaded.parked']);

  test('is planned from its configuration, and the database is left alone', async () => {
    const { code, stdout, stderr } = await load();

    expect({ code, stderr }).toEqual({ code: 0, stderr: '' });
    expect(queuesIn(stdout)).toEqual(CONFIGURED);
  });

  test('that its options inject is told how to do without it, which works with every adapter', async () => {
    const [failed, without] = await Promise.all([
      load('--export', 'OutboxModule'),
      load('--export', 'OutboxModule', '--without', 'DataSource'),
    ]);

    expect(failed).toMatchObject({
      code: 2,
      stderr: expect.stringMatching(/ECONNREFUSED.*add --without DataSource\./),
    });
    expect(without).toMatchObject({ code: 0, stderr: '' });
    expect(queuesIn(without.stdout)).toEqual(CONFIGURED);
  });

  test('gets no plan that is made up of a provider that was left out', async () => {
    expect(await load('--export', 'NamedByDatabaseModule', '--without', 'DataSource')).toMatchObject({
      code: 2,
      stdout: '',
      stderr: expect.stringContaining('The options need a value from DataSource'),
    });
  });
});

test('handlers on providers are in the plan, and their factories do not run', async () => {
  const { code, stdout, stderr } = await warrenProcess(['topology', 'test/cli/fixtures/providers.js', '--json']);

  expect({ code, stderr }).toEqual({ code: 0, stderr: '' });
  expect(JSON.parse(stdout).queues.map(({ name }) => name)).toEqual(
    expect.arrayContaining(['class', 'use-class', 'use-value', 'use-factory']),
  );
});

describe('a monorepo, which Nest bundles', () => {
  const root = mkdtempSync(join(tmpdir(), 'warren-monorepo-'));
  mkdirSync(join(root, 'dist/apps/orders'), { recursive: true });
  writeFileSync(join(root, 'dist/apps/orders/main.js'), 'core_1.NestFactory.create(orders_module_1.OrdersModule);');
  afterAll(() => rmSync(root, { recursive: true }));

  test.each(['dist/apps/orders/main.js', 'dist/apps/orders/orders.module.js', 'apps/orders/src/orders.module.ts'])(
    'is told how to compile a module when it gives %s',
    async (path) => {
      expect(await warren(['topology', join(root, path)])).toMatchObject({
        code: 2,
        stderr: expect.stringContaining('run "npx nest build orders --tsc"'),
      });
    },
  );
});
