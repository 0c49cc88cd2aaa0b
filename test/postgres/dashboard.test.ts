import { expect, test } from '@jest/globals';
import type { Page } from 'playwright-core';
import { open, withBrowser } from '../support/browser.js';
import { startDashboard } from '../support/dashboard.js';
import { LIBRARIES } from '../support/postgres/libraries.js';
import { withPostgres, type Site } from '../support/postgres/suites.js';
import { newest } from '../support/rabbit/suites.js';
import { until } from '../support/waiting.js';
import type { World } from '../support/world.js';

const tileOf = (page: Page, name: string) => page.getByRole('region', { name, exact: true });

/** The page asks for its figures every few seconds. */
const expectOutbox = (page: Page, lines: unknown[]) =>
  until(async () => {
    expect(await tileOf(page, 'Outbox').locator('strong, .muted').allInnerTexts()).toEqual(lines);
  }, 25_000);

function tests(world: World, site: Site) {
  async function start() {
    const db = await LIBRARIES.pg(site.url, 5);
    world.onClose(() => db.close());
    const { url, client } = await startDashboard(world, { options: { database: db.adapter(), queues: ['q'] } });
    const send = (payload) => db.transaction((outbox) => client.publish('q', payload, { outbox }));
    return { ...(await open(world, url)), send };
  }

  test('is absent from an application that has no database', async () => {
    const { page } = await open(world, (await startDashboard(world)).url);

    await tileOf(page, 'Backlog').waitFor();
    expect(await tileOf(page, 'Outbox').count()).toBe(0);
  }, 60_000);

  test('counts a row that can be neither sent nor parked, and the page asks for attention', async () => {
    const { page, faults, send } = await start();
    await expectOutbox(page, ['0', 'not yet sent']);

    await site.query("insert into warren.warren_outbox (due_at, connection, envelope, body) values (1, '', '{', '')");
    await send(1);

    await page.getByText('The outbox holds 1 message that the broker would neither take nor park.').waitFor();
    await expectOutbox(page, ['1', 'not yet sent']);
    expect(faults).toEqual([]);
  }, 60_000);

  // A memory alarm on a shared node would block the other suites.
  if (world.node) return;

  test('shows the backlog and its age while the broker blocks publishes, and empties afterwards', async () => {
    const { page, faults, send } = await start();
    world.memory!.block();
    await send(1);
    await send(2);
    await world.pass(5 * 60_000);

    await expectOutbox(page, ['2', 'oldest due for 5 min']);

    world.memory!.unblock();
    await expectOutbox(page, ['0', 'not yet sent']);
    expect(faults).toEqual([]);
  }, 60_000);
}

withBrowser("the dashboard's outbox tile", (title) =>
  withPostgres()(title, tests, { only: ({ node }) => !node || newest(node.version) }),
);
