// The main tasks, in a real browser.
import { randomBytes } from 'node:crypto';
import { createServer, request } from 'node:http';
import { expect, jest, test } from '@jest/globals';
import type { Page } from 'playwright-core';
import { INDEX } from '../../lib/admin/dead-letters/letter-index.js';
import { open, withBrowser } from '../support/browser.js';
import { startDashboard } from '../support/dashboard.js';
import { newest } from '../support/rabbit/suites.js';
import { describeOnBrokers, type World } from '../support/world.js';

const HOSTILE = '<img src=x onerror="alert(1)"></script><b id="injected">';

/** A load balancer with a path prefix of its own, which never sends two requests in a row to one instance. */
async function balance(world: World, urls: string[]) {
  let turn = 0;
  const server = createServer((incoming, outgoing) => {
    const target = urls[turn++ % urls.length] + incoming.url!.replace('/ops/rabbit/', '');
    const { method, headers } = incoming;
    const onward = request(target, { method, headers, agent: false }, (answer) =>
      answer.pipe(outgoing.writeHead(answer.statusCode!, answer.headers)),
    );
    incoming.pipe(onward.on('error', () => outgoing.destroy()));
  });
  await new Promise<void>((resolve) => server.listen(0, '127.0.0.1', resolve));
  world.onClose(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${(server.address() as any).port}/ops/rabbit/`;
}

const press = (scope, name: string | RegExp) => scope.getByRole('button', { name, exact: true }).click();
const see = (page: Page, text: string | RegExp) => page.getByText(text).first().waitFor();
const rowsOf = (page: Page) => page.getByRole('list', { name: 'Dead letters' }).getByRole('link');

async function confirm(page: Page, verb: string, outcome: string) {
  await press(page.getByRole('dialog'), verb);
  await see(page, outcome);
  await press(page, 'Close');
}

function tasks(world: World) {
  test('a person finds a cause, mends a letter, replays a group and discards the rest, through a balancer', async () => {
    const instances = [await startDashboard(world), await startDashboard(world, { platform: 'Fastify' })];
    const timeouts = Array.from({ length: 55 }, (_, order) => ({ error: `Order ${order} timed out` }));
    await instances[0].fail([...timeouts, { error: 'No address' }, { error: 'The card is blocked' }]);
    const handled = () => instances.flatMap(({ payments }) => payments.handled.map(({ payload }) => payload));
    const { page, faults } = await open(
      world,
      await balance(
        world,
        instances.map(({ url }) => url),
      ),
    );

    await see(page, 'payments.dlq holds 57 dead letters.');
    await page.getByRole('link', { name: 'Topology' }).click();
    await page.getByRole('img', { name: /^shop, topic exchange, leads to payments/ }).waitFor();
    await page.getByRole('img', { name: /^Payments\.charge/ }).waitFor();
    await page.getByRole('link', { name: /^payments\.dlq/ }).click();
    await press(page, 'Next page');
    await see(page, '51–57 of 57');

    await page.getByRole('searchbox').fill('no address');
    await page.keyboard.press('Enter');
    await see(page, '1–1 of 1');
    await rowsOf(page).click();
    await see(page, /at Payments\.charge/);
    const link = page.url();
    await page.reload();
    await press(page, 'Edit and replay');
    await page.getByRole('textbox', { name: 'Body' }).fill('{');
    await see(page, 'This is not valid JSON');
    await page.getByRole('textbox', { name: 'Body' }).fill('{"city":"Leeds"}');
    await confirm(page, 'Replay', 'Replayed 1 dead letter');
    await world.until(() => expect(handled()).toEqual([{ city: 'Leeds' }]));
    await press(page, 'Clear the filters');

    for (const { payments } of instances) payments.isMended = true;
    await page
      .getByRole('region', { name: 'Causes' })
      .getByRole('link', { name: /timed out/ })
      .click();
    await press(page, 'Replay all 55');
    await confirm(page, 'Replay', 'Replayed 55 dead letters');
    await world.until(() => expect(handled()).toHaveLength(56));

    await see(page, '1–1 of 1');
    await page.getByRole('checkbox', { name: /The card is blocked/ }).check();
    await press(page, 'Discard selected');
    await see(page, 'This cannot be undone');
    // The focus is on Cancel.
    await page.keyboard.press('Enter');
    await page.getByRole('dialog').waitFor({ state: 'detached' });
    expect(await world.depth('payments.dlq')).toBe(1);
    await press(page, 'Discard selected');
    await confirm(page, 'Discard', 'Discarded 1 dead letter');
    await see(page, 'No dead letters');
    await page.locator('h1:focus').waitFor();

    await page.goto(link);
    await see(page, 'This dead letter is gone');
    expect([faults, await world.depth('payments.dlq')]).toEqual([[], 0]);
  }, 90_000);

  test('a lost broker shows as such, and the page recovers', async () => {
    world.reconnectAtOnce();
    const { page } = await open(world, (await startDashboard(world)).url);
    await see(page, 'Nothing needs attention');

    world.goAway();
    await see(page, 'The broker cannot be reached');
    world.comeBack();
    await page.getByText('The broker cannot be reached').waitFor({ state: 'detached' });
  }, 90_000);

  test('a queue with more dead letters than an index holds says so, until the oldest have been dealt with', async () => {
    const replaced = jest.replaceProperty(INDEX, 'mostLetters', 3 as never);
    world.onClose(() => replaced.restore());
    const { url, fail } = await startDashboard(world);
    await fail(['one', 'two', 'three', 'four', 'five'].map((name) => ({ error: `Order ${name} failed` })));
    const { page, faults } = await open(world, `${url}#/dead-letters?queue=payments`);
    const shown = async () => (await rowsOf(page).allInnerTexts()).map((text) => /Order (\w+) failed/.exec(text)?.[1]);

    await see(page, 'Only the oldest 3 of 5 are shown, searched and acted on.');
    expect(await shown()).toEqual(['one', 'two', 'three']);

    await press(page, 'Discard all 3');
    await confirm(page, 'Discard', 'Discarded 3 dead letters');
    await press(page, 'Refresh');

    await see(page, '1–2 of 2');
    expect(await shown()).toEqual(['four', 'five']);
    expect([await page.getByText('Only the oldest').count(), faults]).toEqual([0, []]);
  }, 90_000);

  if (world.node) return;

  test('on a phone, a reader sees hostile, huge and binary letters as text, and has no actions', async () => {
    const { url, fail } = await startDashboard(world, { dashboard: { authorize: () => ({ user: HOSTILE }) } });
    await fail([{ error: HOSTILE }], { headers: { [HOSTILE]: HOSTILE } });
    await fail([{ error: 'huge', text: 'x'.repeat(16 * 2 ** 20 - 100) }, randomBytes(2 ** 20)]);
    const { page, faults } = await open(world, `${url}#/dead-letters?queue=payments`, {
      viewport: { width: 360, height: 700 },
    });
    const overflow = () => page.evaluate('document.documentElement.scrollWidth - innerWidth');

    for (const [row, shown] of [`Error: ${HOSTILE}`, 'JSON · 16.0 MiB', 'Binary · 1.0 MiB'].entries()) {
      await rowsOf(page).nth(row).click();
      await page.getByRole('region', { name: 'Body' }).waitFor();
      await see(page, shown);
      if (row > 0) {
        await press(page, 'Load more');
        await see(page, 'so it cannot be edited.');
      }
      const forbidden = page.locator('img, #injected').or(page.getByRole('button', { name: /Replay|Discard/i }));
      expect([await forbidden.count(), await overflow()]).toEqual([0, 0]);
      await page.goBack();
    }
    expect(faults).toEqual([]);
  }, 90_000);
}

withBrowser("the dashboard's page", (title) =>
  describeOnBrokers(title, tasks, { only: ({ node }) => !node || newest(node.version) }),
);
