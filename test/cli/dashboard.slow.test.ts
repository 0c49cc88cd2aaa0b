import { expect, test } from '@jest/globals';
import { clientOf, http } from '../support/dashboard.js';
import { Worker } from './fixtures/on-call.js';
import { describeOnNodes, MODULE, onCall } from './on-call.js';

describeOnNodes('warren dashboard', (world) => {
  const { start, managed } = onCall(world);

  async function serve(...argv: string[]) {
    const { child, output, ended } = start(['dashboard', ...argv]);
    world.onClose(() => child.kill());
    await world.until(() => expect(output.stdout).toMatch(/^http:\/\/127\.0\.0\.1:\d+\/[\w-]{32}\/\n$/));
    const url = output.stdout.trim();
    return { url, call: clientOf(url), stop: () => (child.kill('SIGINT'), ended) };
  }

  test('needs its token and a loopback host, and changes nothing without --write', async () => {
    const { client } = await world.start({ controllers: [Worker] });
    await world.declareQueue('foreign');
    await client.publish('order.made', 1, { exchange: 'shop' });
    await world.expectDepth('failed', 1);
    const [reading, writing] = await Promise.all([serve(...managed()), serve(MODULE, '--write')]);
    const namesIn = (items) => items.map(({ name }) => name);

    expect((await http(`${writing.url}?asset=script`)).status).toBe(200);
    expect((await http(new URL(writing.url).origin)).status).toBe(403);
    expect((await http(new URL(new URL(reading.url).pathname, writing.url).href)).status).toBe(403);
    expect((await http(writing.url, { headers: { host: 'other.example' } })).status).toBe(403);

    expect(namesIn((await reading.call('overview')).result.figures.queues)).toContain('foreign');
    expect(namesIn((await reading.call('topology')).result.nodes).filter((name) => /\.v\d\./.test(name))).toEqual([]);
    expect(namesIn((await writing.call('overview')).result.figures.queues)).toEqual(['ledger', 'mail', 'payments']);
    expect(namesIn((await writing.call('topology')).result.nodes)).toContain('Worker.pay');

    const action = { verb: 'discard', selection: { ids: [(await writing.call('letters')).result.letters[0].id] } };
    expect((await reading.call('action', {}, action)).status).toBe(403);
    expect((await writing.call('action', {}, action)).result.done).toBe(1);
    expect(await writing.stop()).toMatchObject({ code: 0, stderr: expect.stringContaining('discarded 1 dead letter') });
  });
});
