import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { QueueConsumer } from 'nestjs-warren';
import { controllerWith, range, recorder } from '../support/handlers.js';
import { sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

const outcomeOf = (publish: Promise<void>) =>
  publish.then(
    () => 'routed',
    (error) => error.name,
  );

/** Few values for each field, so that most messages have a twin. A return shows nothing of `BCC`. */
const twin = fc.record({
  exchange: fc.constantFrom('bound', 'unbound'),
  key: fc.constantFrom('in', 'out'),
  body: fc.constantFrom('a', 'a', 'b'),
  messageId: fc.constantFrom('id', 'id', 'other'),
  headers: fc.constantFrom(undefined, undefined, { BCC: ['in'] }, { BCC: ['out'] }, { CC: ['in'] }),
  mandatory: fc.constantFrom(true, true, true, false),
});

const isRouted = ({ exchange, key, headers }) =>
  exchange === 'bound' && [key, ...(headers?.BCC ?? []), ...(headers?.CC ?? [])].includes('in');

describeOnBrokers('a returned message', (world) => {
  /** A quorum queue confirms late, so returns overtake the confirms of earlier messages. */
  async function start() {
    for (const exchange of ['bound', 'unbound']) await world.declareExchange(exchange, 'direct');
    await world.declareQueue('q', { 'x-queue-type': 'quorum' }, { exchange: 'bound', routingKey: 'in' });
    const { client } = await world.start({ transport: false });
    // The first publish to an exchange waits for a trial, and would not be in flight with the others.
    for (const exchange of ['bound', 'unbound']) await client.publish('out', '', { exchange, mandatory: false });
    return client;
  }

  test('fails its own publish, among messages that are nearly or wholly identical', async () => {
    const client = await start();
    let routed = 0;
    const property = fc.asyncProperty(fc.array(twin, { maxLength: 40, size: 'max' }), async (messages) => {
      const outcomes = messages.map(({ key, body, ...options }) =>
        outcomeOf(client.publish(key, body, { ...options, timestamp: 1 })),
      );
      routed += messages.filter(isRouted).length;
      expect(await Promise.all(outcomes)).toEqual(
        messages.map((each) => (isRouted(each) || !each.mandatory ? 'routed' : 'UnroutableError')),
      );
    });
    await fc.assert(property, { seed: 22, numRuns: 40 });
    await world.expectDepth('q', routed);
  });

  test('fails only the identical messages that came after their binding was removed', async () => {
    const client = await start();
    const outcomes: Promise<string>[] = [];
    const publish = () =>
      outcomes.push(outcomeOf(client.publish('in', 'a', { exchange: 'bound', messageId: 'id', timestamp: 1 })));
    publish();
    await outcomes[0];

    let isBound = true;
    const binding = { source: 'bound', destination: 'q', routingKey: 'in', arguments: {} };
    const unbinding = world
      .raw((channel) => channel.unbind({ ...binding, destinationType: 'queue' }))
      .finally(() => (isBound = false));
    for (; isBound; await sleep(0)) range(5).forEach(publish);
    await unbinding;
    publish();

    const settled = await Promise.all(outcomes);
    const routed = settled.indexOf('UnroutableError');
    expect(settled.lastIndexOf('routed')).toBe(routed - 1);
    await world.expectDepth('q', routed);
  });

  test('is told from its twin by a header that handlers do not see', async () => {
    const handle = recorder();
    const { client } = await world.start({ controllers: [controllerWith(QueueConsumer('jobs'), handle)] });
    await Promise.all(range(3).map(() => client.publish('jobs', 'a', { messageId: 'id', headers: { own: 1 } })));
    await world.until(() => handle.calls.length === 3);
    for (const { context } of handle.calls) expect(context.headers).toEqual({ own: 1 });
  });
});
