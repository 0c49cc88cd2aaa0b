// The part of dead-letters.js that asks through the dashboard's HTTP interface, as the page does.
import assert from 'node:assert/strict';

export async function measureDashboard(url, { timed, megabytesInUse }) {
  async function call(api, params = {}, body) {
    const response = await fetch(`${url}?${new URLSearchParams({ api, queue: 'long', ...params })}`, {
      headers: { 'x-warren-dashboard': '1' },
      ...(body && { method: 'POST', body: JSON.stringify(body) }),
    });
    const lines = (await response.text()).trim().split('\n');
    const { result, error } = JSON.parse(lines.at(-1));
    assert.equal(error, undefined);
    return { ...result, reports: lines.length - 1 };
  }

  await call('letters', { queue: 'short' });
  const before = megabytesInUse();
  const { groups, scan, reports } = await timed('first scan of 100,000', () => call('letters'));
  console.log(`reports of progress: ${reports}, index: ${megabytesInUse() - before} MB`);
  assert.equal(scan.indexed, 100_000);

  const views = {
    'first page': [{}, 100_000],
    'last page': [{ offset: 99_950 }, 100_000],
    'one cause': [{ group: groups[0].id }, 90_000],
    'search of every field': [{ text: 'orders/99999' }, 1],
    'search by error': [{ error: 'declined' }, 10_000],
    'search by body': [{ body: ':99999,' }, 1],
    'search by header': [{ header: 'tenant=tenant-49' }, 2000],
    'search by key': [{ key: 'order.paid' }, 100_000],
    'search by time': [{ from: new Date(1.7e12 + 50_000).toISOString() }, 50_000],
  };
  for (const [name, [params, total]] of Object.entries(views))
    assert.equal((await timed(name, () => call('letters', params))).matches.total, total);
  const { id } = (await call('letters', { offset: 99_950 })).letters.at(-1);
  assert.match((await timed("one letter's page", () => call('letter', { id }))).letter.body.text, /99999/);
  assert.ok((await timed('overview', () => call('overview'))).figures);

  const filters = { group: groups[1].id };
  const replay = { verb: 'replay', selection: { filters, matches: (await call('letters', filters)).matches } };
  assert.equal((await timed('replay of a cause of 10,000', () => call('action', {}, replay))).done, 10_000);
}
