// RabbitMQ can forget a queue that it has just made. Here a test plays that part: it deletes the queue during an outage.
// test/faults/young-queues.test.ts kills a real node.
import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { DeadLetter, QueueConsumer } from 'nestjs-warren';
import { MemoryConnection } from '../../lib/broker/memory/memory-connection.js';
import { YoungQueues } from '../../lib/topology/reconcile/young-queues.js';
import { DELAYS } from '../../lib/util/tuning/delays.js';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { setSaveTime } from '../support/save-time.js';
import { failureOf, sleep } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

const SAVE_TIME = 300;
const NEVER = 600_000;
/** A message with this delay waits in `RUNG`, also when it is sent again some seconds later. */
const DELAY = '2500s';
const RUNG = 'warren.v2.delay.2000000ms';
const QUORUM = { 'x-queue-type': 'quorum' };

function saveAfter(queueSaveTime: number) {
  setSaveTime(queueSaveTime);
  Object.assign(MemoryConnection.prototype, { queueSaveTime });
}

async function timeOf(work: () => Promise<unknown>) {
  const start = performance.now();
  await work();
  // A timer may fire up to a millisecond before the clock has reached its time.
  return performance.now() - start + 2;
}

describeOnBrokers('a young queue', (world) => {
  beforeEach(() => saveAfter(SAVE_TIME));
  afterEach(() => saveAfter(0));

  const deleteQueue = (queue: string) => world.raw((channel) => channel.deleteQueue(queue));

  /** The application's next connection finds the queue gone, and saves at once. */
  async function forget(queue: string) {
    await deleteQueue(queue);
    saveAfter(0);
    world.dropConnections();
  }

  /** An application whose connection is past the time in which every queue counts as young. */
  async function startSettled(definition = {}) {
    await world.declareQueue('old', QUORUM);
    const started = await world.start(definition);
    await started.client.publish('old', 0);
    return started;
  }

  /** Unlike `saveAfter`, this reaches connections that are open. */
  function saveLaterQueuesAfter(time: number) {
    const spy = jest.spyOn(YoungQueues.prototype as any, 'saveTime', 'get').mockReturnValue(time);
    world.onClose(() => spy.mockRestore());
  }

  test('gets a delayed message again if the broker forgets it', async () => {
    saveAfter(NEVER);
    const { client } = await world.start({ options: { queues: ['jobs'] } });
    const publishing = client.publish('jobs', 1, { delay: DELAY });
    await world.expectDepth(RUNG, 1);
    await forget(RUNG);
    await publishing;
    expect(await world.depth(RUNG)).toBe(1);
  });

  test('gets its messages again in their order, also if another instance made it', async () => {
    const options = { queues: ['jobs'] };
    await world.start({ options });
    saveAfter(NEVER);
    const { client } = await world.start({ options });
    const publishing = range(5).map((index) => client.publish('jobs', index));
    await world.expectDepth('jobs', 5);
    await forget('jobs');
    await Promise.all([...publishing, client.publish('jobs', 5)]);
    expect((await world.take('jobs', 6)).map(({ json }) => json)).toEqual(range(6));
  });

  test('leaves a failed message in its own queue until its dead-letter copy is saved', async () => {
    saveAfter(NEVER);
    const handle = recorder(() => fail());
    await world.start({ controllers: [controllerWith([QueueConsumer('jobs'), DeadLetter({ retry: [] })], handle)] });
    await world.send('jobs', '1');
    await world.expectDepth('jobs.dlq', 1);
    await forget('jobs.dlq');
    await world.expectDepth('jobs.dlq', 1);
    expect(handle.payloads()).toEqual([1, 1]);
  });

  test('makes the outcome of a transaction unknown if the connection ends first', async () => {
    saveAfter(NEVER);
    const { client } = await world.start({ options: { queues: ['jobs'] } });
    const failure = failureOf(client.transaction((tx) => tx.publish('jobs', 1)));
    await world.expectDepth('jobs', 1);
    await forget('jobs');
    expect(await failure).toMatchObject({ outcome: 'unknown' });
  });

  test('holds up neither its consumer nor a rate limit', async () => {
    saveAfter(NEVER);
    const handle = recorder();
    const consumer = QueueConsumer({ queue: 'jobs', rateLimit: { max: 5, per: '1h' } });
    const { client } = await world.start({ controllers: [controllerWith(consumer, handle)] });
    const abort = new AbortController();
    const failure = failureOf(client.publish('jobs', 1, { signal: abort.signal }));
    await world.until(() => handle.calls.length === 1);
    abort.abort();
    expect(await failure).toMatchObject({ outcome: 'unknown' });
  });

  test('holds up no due message, however many are unsaved', async () => {
    // The relay would otherwise give up on the unsaved ones after some seconds, and so get past them.
    const replaced = jest.replaceProperty(DELAYS, 'confirmTimeoutTicks', Infinity as never);
    world.onClose(() => replaced.restore());
    const options = { queues: ['jobs'] };
    saveAfter(0);
    const publisher = await world.start({ options });
    await Promise.all(range(300).map((index) => publisher.client.publish('jobs', index, { delay: '1s' })));
    await publisher.close();
    saveAfter(NEVER);
    await world.start({ options });
    await world.pass(1000);
    await world.until(async () => (await world.depth('jobs')) >= 300);
    await forget('jobs');
  });

  test('holds up no publish to an old queue', async () => {
    const { client } = await startSettled();
    saveLaterQueuesAfter(NEVER);
    const abort = new AbortController();
    const young = failureOf(client.publish('old', 1, { delay: DELAY, signal: abort.signal }));
    await world.expectDepth(RUNG, 1);

    await client.publish('old', 2);

    abort.abort();
    expect(await young).toMatchObject({ outcome: 'unknown' });
  });

  if (!world.node) {
    test('fails no publish whose timeout is shorter than the wait', async () => {
      const { client } = await startSettled();
      saveLaterQueuesAfter(2000);
      expect(await timeOf(() => client.publish('old', 1, { delay: DELAY, timeout: 1500 }))).toBeGreaterThanOrEqual(
        2000,
      );
    });
  }

  test('is waited for on first use, through an exchange, and after a repair', async () => {
    const { client, server } = await startSettled({ options: { exchanges: ['events'] } });
    const delay = () => client.publish('old', 1, { delay: DELAY });
    expect(await timeOf(delay)).toBeGreaterThanOrEqual(SAVE_TIME);

    const subscribeAndPublish = async () => {
      await server.subscribe({ queue: 'late', exchange: 'events', routingKey: 'key' }, () => undefined);
      await client.publish('key', 1, { exchange: 'events' });
    };
    expect(await timeOf(subscribeAndPublish)).toBeGreaterThanOrEqual(SAVE_TIME);

    await deleteQueue(RUNG);
    expect(await timeOf(delay)).toBeGreaterThanOrEqual(SAVE_TIME);
  });

  test('is suspected when an address that was unroutable takes a message', async () => {
    await world.declareExchange('events', 'topic');
    const { client } = await startSettled();
    const publish = () => client.publish('key', 1, { exchange: 'events' });
    expect(await failureOf(publish())).toMatchObject({ name: 'UnroutableError' });
    await world.declareQueue('theirs', QUORUM, { exchange: 'events' });
    expect(await timeOf(publish)).toBeGreaterThanOrEqual(SAVE_TIME);
  });

  if (world.node) {
    test('is not trusted while the broker is silent', async () => {
      const { client } = await startSettled();
      let isResolved = false;
      const publishing = client.publish('old', 1, { delay: DELAY }).then(() => (isResolved = true));
      await world.expectDepth(RUNG, 1);
      world.proxy.freeze();
      // An answer that has passed the proxy is still to be read.
      await sleep(20);
      const wasResolved = isResolved;
      await sleep(2 * SAVE_TIME);
      expect(isResolved).toBe(wasResolved);
      world.proxy.thaw();
      await publishing;
    });
  }
});
