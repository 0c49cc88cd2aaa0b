import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { BrokerError } from '../../lib/broker/broker-error.js';
import { GeneratedNames } from '../../lib/message/stored-format.js';
import { generatedQueue } from '../../lib/topology/plan/topology.js';
import { Reconciler } from '../../lib/topology/reconcile/reconciler.js';
import { systemClock } from '../../lib/util/clock.js';
import { DEFAULTS } from '../../lib/util/defaults.js';
import { range } from '../support/handlers.js';
import { deferred, until } from '../support/waiting.js';

/** Notes what it is asked, and answers as `answers` says. */
class Connection {
  calls: string[] = [];
  answers: Record<string, () => unknown> = {};
  open = 0;
  mostOpen = 0;

  async openChannel() {
    this.mostOpen = Math.max(this.mostOpen, ++this.open);
    const close = async () => void ((this.open -= Number(channel.isOpen)), (channel.isOpen = false));
    const ask = async (call: string) => {
      this.calls.push(call);
      try {
        await this.answers[call]?.();
      } catch (error) {
        await close();
        throw error;
      }
    };
    const channel = {
      isOpen: true,
      close,
      declareExchange: ({ name }) => ask(`exchange ${name}`),
      declareQueue: ({ name }) => ask(`queue ${name}`),
      checkQueue: (name) => ask(`check ${name}`),
      bind: ({ source, destination }) => ask(`bind ${source} ${destination}`),
    };
    return channel;
  }
}

const refusal = (code: number, text: string) => () => Promise.reject(new BrokerError(code, text));
const consumer = (name: string, options = {}) => ({
  origin: name,
  queues: [{ name, deadLetterExchange: false as const, bindings: [{ exchange: 'e' }], ...options }],
});
const waiting = () => ({ queues: [generatedQueue('wait')] });

const timers = new Set<{ delay: number; run(): void }>();
beforeEach(() => {
  timers.clear();
  jest.spyOn(systemClock, 'setTimer').mockImplementation((delay, run) => {
    const timer = { delay, run };
    timers.add(timer);
    return { cancel: () => void timers.delete(timer) };
  });
});
afterEach(() => void jest.restoreAllMocks());

async function fire(delay: number) {
  await new Promise(setImmediate);
  const due = [...timers].filter((timer) => timer.delay === delay);
  expect(due).not.toHaveLength(0);
  for (const timer of due) if (timers.delete(timer)) timer.run();
}

function setUp(needs: never[] | object[] = [], mode = 'declare') {
  const warnings: string[] = [];
  const logger = { warn: (line) => warnings.push(line) };
  const topology = new Reconciler(mode as never, new GeneratedNames('warren'), logger as never);
  topology.add(needs as never);
  const connect = async (isStartup: boolean, answers = {}) => {
    const connection = Object.assign(new Connection(), { answers });
    await topology.attach(connection as never, isStartup);
    return connection;
  };
  return { topology, connect, warnings };
}

test('a large plan is declared once, ends before bindings, on a few channels that are closed again', async () => {
  const { connect } = setUp(range(500).map((number) => consumer(`q${number}`)));

  const { calls, open, mostOpen } = await connect(true);

  expect(calls.map((call) => call[0]).join('')).toMatch(/^eq{500}b{500}$/);
  expect([open, mostOpen]).toEqual([0, DEFAULTS.topologyChannels]);
});

test("an update declares only its own needs, and hears of no other's refusal", async () => {
  const { topology, connect } = setUp([consumer('a')]);
  const connection = await connect(true, { 'queue bad': refusal(403, 'ACCESS_REFUSED') });
  const [good, bad] = [consumer('b'), consumer('bad')];
  connection.calls = [];
  topology.add([bad, good]);

  await topology.update([good]);

  expect(connection.calls).toEqual(['queue b', 'bind e b']);
  await expect(topology.update([bad])).rejects.toThrow('"bad" may not be declared');
});

test('what is added during a reconnect is declared before the connection is used', async () => {
  const { topology, connect } = setUp([consumer('a')]);

  const { calls } = await connect(false, { 'bind e a': () => topology.add([consumer('b')]) });

  expect(calls.slice(-2)).toEqual(['queue b', 'bind e b']);
});

test('what is made on first use is made once, and restored after a reconnect and by a repair', async () => {
  const { topology, connect } = setUp();
  const first = await connect(true);

  await Promise.all([topology.use('wait', waiting), topology.use('wait', waiting)]);
  expect([topology.use('wait', waiting), first.calls]).toEqual([undefined, ['queue wait']]);

  const second = await connect(false);
  await topology.repair();
  expect(second.calls).toEqual(['queue wait', 'queue wait']);
});

test('a first use that is refused rejects, and is not kept', async () => {
  const { topology, connect } = setUp([], 'none');
  await connect(true, { 'check wait': refusal(404, "NOT_FOUND - no queue 'wait'") });

  await expect(topology.use('wait', waiting)).rejects.toThrow('"wait" does not exist');

  expect([topology.has('wait'), topology.plan.queues, (await connect(false)).calls]).toEqual([false, [], []]);
});

test('after a reconnect, a refusal holds nothing else up, and is tried again with its bindings', async () => {
  const { connect, warnings } = setUp([consumer('a'), consumer('b')]);
  const connection = await connect(false, { 'queue a': refusal(403, 'ACCESS_REFUSED') });
  expect(connection.calls).toContain('bind e b');
  expect(warnings).toEqual([expect.stringContaining('"a" may not be declared')]);

  Object.assign(connection, { calls: [], answers: {} });
  await fire(DEFAULTS.topologyRetry);

  await until(() => expect(connection.calls).toEqual(['queue a', 'bind e a']));
});

test('start-up goes past a classic queue that is not answered for, and binds it when it is', async () => {
  const { topology, connect } = setUp([consumer('rpc', { type: 'classic' }), consumer('b')]);
  const answer = deferred();
  const connecting = connect(true, { 'queue rpc': () => answer.promise });

  await fire(DEFAULTS.startupDeclareWait);
  const { calls } = await connecting;
  await topology.update();
  expect(calls.filter((call) => call.startsWith('bind'))).toEqual(['bind e b']);
  expect(topology.outageError('rpc')?.message).toMatch(/does not answer for "rpc".*Start that node again/);

  answer.resolve();
  await until(() => expect(calls).toContain('bind e rpc'));
  expect(topology.outageError('rpc')).toBeUndefined();
});

test('start-up goes past a queue whose node is said to be down', async () => {
  const { topology, connect } = setUp([consumer('rpc', { type: 'classic' })]);
  const down = refusal(404, "NOT_FOUND - home node 'a@b' of durable queue 'rpc' in vhost '/' is down or inaccessible");

  await connect(true, { 'queue rpc': down, 'bind e rpc': down });

  expect(topology.outageError('rpc')?.message).toMatch(/"rpc".*home node 'a@b'.*Start that node again/);
});
