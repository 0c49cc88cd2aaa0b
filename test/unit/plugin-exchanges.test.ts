// The delayed-message plugin does not come with RabbitMQ, so its refusals are played by a stand-in.
import { expect, test } from '@jest/globals';
import { BrokerError } from '../../lib/broker/broker-error.js';
import { Router } from '../../lib/consuming/pipeline/router.js';
import { GeneratedNames } from '../../lib/message/stored-format.js';
import { isHeldByPlugin } from '../../lib/publishing/delayed-exchange.js';
import { Preflight } from '../../lib/publishing/preflight.js';
import { Reconciler } from '../../lib/topology/reconcile/reconciler.js';

const DELAYED = 'x-delayed-message';
const stated = { name: 'e', type: DELAYED, arguments: { 'x-delayed-type': 'topic' } };

/** A broker on which every exchange but `plain` exists with this type. */
function brokerWith(existing: string) {
  const accept = async () => undefined;
  const declareExchange = async ({ name, type, arguments: args }) => {
    if (name === 'plain') return;
    if (type !== existing) {
      const text = `inequivalent arg 'type' for exchange '${name}' in vhost '/': received '${type}' but current is '${existing}'`;
      throw new BrokerError(406, `PRECONDITION_FAILED - ${text}`);
    }
    if (type === DELAYED && !args['x-delayed-type'])
      throw new BrokerError(
        406,
        "PRECONDITION_FAILED - Invalid argument, 'x-delayed-type' must be an existing exchange type",
      );
  };
  const channel = {
    isOpen: true,
    declareExchange,
    checkExchange: accept,
    declareQueue: accept,
    bind: accept,
    close: accept,
  };
  return { openChannel: async () => channel } as never;
}

async function topologyWith(exchange, existing = DELAYED) {
  const topology = new Reconciler('declare', new GeneratedNames('warren'), console);
  const bindings = [{ exchange, routingKey: ['order.*', 'refund.*'] }];
  topology.add([{ origin: 'test', queues: [{ name: 'q', bindings }] }]);
  await topology.attach(brokerWith(existing), true);
  return topology;
}

test.each([
  [stated, DELAYED, undefined],
  ['e', DELAYED, undefined],
  ['e', 'x-recent-history', 'order.*'],
])('on %j, which exists as %s, each key finds its method', async (exchange, existing, forOtherKeys) => {
  const topology = await topologyWith(exchange, existing);
  const routes = topology.bindingsTo('q').map((binding) => ({ target: binding.routingKey, bindings: [binding] }));
  const router = new Router('q', routes, topology);

  const found = ['refund.made', 'order.made', 'other'].map((routingKey) =>
    router.find({ exchange: 'e', routingKey, wireHeaders: {} } as never),
  );

  expect(found).toEqual(['refund.*', 'order.*', forOtherKeys]);
});

test('a delayed-message exchange is checked as the type that it routes by', async () => {
  await expect(topologyWith({ name: 'e', type: DELAYED })).rejects.toThrow("needs arguments['x-delayed-type']");
  await expect(topologyWith({ ...stated, arguments: { 'x-delayed-type': 'direct' } })).rejects.toThrow('literally');
});

test.each([
  ['e', 5000, true],
  ['not in the plan', '5000', true],
  ['e', 0, false],
  ['e', undefined, false],
  ['plain', 5000, false],
])('a return from %j with x-delay %j means that the plugin holds it: %s', async (exchange, delay, expected) => {
  const message = {
    exchange,
    routingKey: 'k',
    content: Buffer.alloc(0),
    properties: { headers: { 'x-delay': delay } },
  };

  expect(await isHeldByPlugin(await topologyWith(stated), message)).toBe(expected);
});

test("no trial message goes to a plugin's exchange, which may keep what it routes", async () => {
  const tried: string[] = [];
  const accept = async () => undefined;
  const publish = ({ exchange }) => tried.push(exchange);
  const channel = { enableTransactions: accept, publish, rollback: accept, close: accept };
  const connector = { events: { on() {} }, pair: { publishing: { openChannel: async () => channel } } };
  const preflight = new Preflight(connector as never, await topologyWith('e', 'x-lvc'));

  for (const exchange of ['e', 'plain']) {
    const message = { exchange, routingKey: 'k', content: Buffer.alloc(10_000), properties: {} };
    for (let verdict; (verdict = preflight.check(message));) await verdict;
  }

  expect(tried).toEqual(['', 'plain']);
});
