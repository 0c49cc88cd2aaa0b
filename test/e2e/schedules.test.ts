import { expect, jest, test } from '@jest/globals';
import { Injectable } from '@nestjs/common';
import { CronConsumer, DeadLetter, QueueConsumer, RabbitHealthIndicator } from 'nestjs-warren';
import { MemoryChannel } from '../../lib/broker/memory/memory-channel.js';
import { notesOn } from '../../lib/dashboard/notes.js';
import { tokenOf } from '../../lib/runtime/tokens.js';
import { controllerWith } from '../support/handlers.js';
import { deferred, sleep } from '../support/waiting.js';
import { describeOnBrokers, type World } from '../support/world.js';

const HOUR = 3_600_000;
const HOURLY = { queue: 'report', cron: '0 * * * *' };

function start(world: World, options, handle: (tick, context) => unknown, ...decorators) {
  return world.start({ controllers: [controllerWith([CronConsumer(options), ...decorators], handle)] });
}

/** Moves the clock to half past the hour. `hours` then gets each tick as a number of hours after the last full one. */
async function halfPast(world: World) {
  const origin = (Math.floor(world.now() / HOUR) + 1) * HOUR;
  await world.pass(origin + HOUR / 2 - world.now());
  const hours: number[] = [];
  const record = ({ scheduledFor }) => void hours.push((Date.parse(scheduledFor) - origin) / HOUR);
  return { origin, hours, record };
}

describeOnBrokers('A schedule', (world) => {
  test('runs each tick once over two instances, through a deploy', async () => {
    const runs: { time: number; id: string }[] = [];
    const record = ({ scheduledFor }, { properties }) =>
      void runs.push({ time: Date.parse(scheduledFor), id: properties.messageId });
    const options = { queue: 'report', cron: '* * * * * *', missed: 'skip' };
    const startedAt = world.now();
    const first = await start(world, options, record);
    await start(world, options, record);
    for (const count of [1, 2]) {
      await world.pass(1000);
      await world.until(() => expect(runs.length).toBeGreaterThanOrEqual(count));
      await first.close();
    }

    expect(runs[0].time).toBeGreaterThan(startedAt);
    const times = runs.map((_, index) => runs[0].time + index * 1000);
    expect(runs).toEqual(times.map((time) => ({ time, id: `report:${new Date(time).toISOString()}` })));
    expect(world.logger.problems).toEqual([]);
  });
});

describeOnBrokers(
  'A schedule',
  (world) => {
    test('on a provider fires a day of ticks in advance(), and publishes nothing else', async () => {
      const { hours, record } = await halfPast(world);
      const provider = controllerWith([CronConsumer({ useFactory: () => HOURLY })], record);
      Injectable()(provider);
      const { app } = await world.start({ providers: [provider] });
      await world.memory!.advance('1d');

      expect(hours).toEqual(Array.from({ length: 24 }, (_, index) => index + 1));
      expect(world.memory!.published().map(({ routingKey }) => routingKey)).toEqual(hours.map(() => 'report'));
      expect(notesOn(app.get(tokenOf('Runtime')).consumers.get('report'))).toMatchObject([
        { label: expect.stringMatching(/^Next tick \d{4}-\d\d-\d\d \d\d:00 UTC$/) },
      ]);
    });

    test.each([
      [undefined, [1, 4, 5]],
      ['all', [1, 2, 3, 4, 5]],
      ['skip', [1, 5]],
    ])('with missed: %s runs %j around downtime', async (missed, expected) => {
      const { hours, record } = await halfPast(world);
      const first = await start(world, { ...HOURLY, missed }, record);
      await world.pass(HOUR);
      await first.close();
      await world.pass(3 * HOUR);
      await start(world, { ...HOURLY, missed }, record);
      await world.pass(HOUR);

      expect(hours).toEqual(expected);
      expect(world.logger.problems).toEqual(missed === 'all' ? [] : [expect.stringContaining('missed its ticks')]);
    });

    test.each([
      ['a broker restart', 'stop', 'start'],
      ['a memory alarm', 'block', 'unblock'],
    ])('loses no tick to %s', async (_title, begin, end) => {
      const { hours, record } = await halfPast(world);
      await start(world, { ...HOURLY, missed: 'skip' }, record);
      await world.pass(HOUR / 2 - 20_000);
      world.memory![begin]();
      await world.pass(25_000);
      world.memory![end]();
      await world.pass(HOUR);
      expect(hours).toEqual([1, 2]);
    });

    test('follows a changed expression from the takeover on', async () => {
      const { hours, record } = await halfPast(world);
      const old = await start(world, HOURLY, record);
      await world.pass(HOUR);
      await start(world, { ...HOURLY, cron: '*/15 * * * *', missed: 'all' }, record);
      await world.pass(HOUR / 6);
      await old.close();
      await world.pass(HOUR / 2);
      expect(hours).toEqual([1, 1.75, 2]);
    });

    test('retries, dead-letters and replays a tick under its id', async () => {
      const { hours, record } = await halfPast(world);
      const fail = (tick) => {
        record(tick);
        if (hours.length <= 2) throw new Error('Not now');
      };
      const { client } = await start(world, HOURLY, fail, DeadLetter({ retry: ['1m'] }));
      await world.pass(0.75 * HOUR);
      await client.deadLetters('report').replay();
      await world.pass(HOUR / 2 + 1);
      await world.pass(HOUR / 2);
      expect(hours).toEqual([1, 1, 1, 2]);
    });

    test('starts no run while one is under way on any instance, even one that is closing', async () => {
      const { hours, record } = await halfPast(world);
      const done = deferred();
      const options = { ...HOURLY, cron: '* * * * *' };
      const first = await start(world, options, (tick) => (record(tick), done.promise));
      await start(world, options, record);
      for (const count of [1, 2, 3]) {
        await world.until(() => expect(world.memory!.published()).toHaveLength(count - 1));
        await sleep(20);
        (world.memory!.clock as any).jump(60_000);
      }
      await world.until(() => expect(world.memory!.published()).toHaveLength(3));
      const closed = first.close();
      await sleep(50);
      expect(hours).toHaveLength(1);
      done.resolve();
      await closed;
      await world.memory!.idle();
      expect(hours.map((hour) => Math.round(hour * 60))).toEqual([31, 32, 33]);
    });

    test.each([
      ['kept the tick', false],
      ['lost the tick', true],
    ])('runs a tick once after a transaction with an unknown outcome that %s', async (_title, losesTick) => {
      const { hours, record } = await halfPast(world);
      await start(world, HOURLY, record);
      const { commit, publish } = MemoryChannel.prototype;
      jest.spyOn(MemoryChannel.prototype, 'commit').mockImplementationOnce(async function (this: never) {
        await commit.call(this);
        throw new Error('partial tx completion');
      });
      let dropsTick = losesTick;
      jest.spyOn(MemoryChannel.prototype, 'publish').mockImplementation(function (this: never, message, mandatory) {
        if (!dropsTick || message.routingKey !== 'report') return publish.call(this, message, mandatory);
        dropsTick = false;
        return true;
      });
      world.onClose(() => jest.restoreAllMocks());
      await world.pass(2 * HOUR);

      expect(hours).toEqual([1, 2]);
      expect(world.memory!.published().filter(({ headers }) => headers['warren-tick-resent'])).toHaveLength(1);
    });

    test('runs a tick that its transaction lost, though the holder never sends it again', async () => {
      const { hours, record } = await halfPast(world);
      const first = await start(world, { ...HOURLY, missed: 'skip' }, record);
      const { publish } = MemoryChannel.prototype;
      jest.spyOn(MemoryChannel.prototype, 'publish').mockImplementation(function (this: never, message, mandatory) {
        return message.routingKey === 'report' || publish.call(this, message, mandatory);
      });
      // The state is committed alone, and the holder learns nothing more.
      const { committer } = first.app.get(tokenOf('Runtime')).services;
      const commit = committer.commit.bind(committer);
      const outcome = deferred();
      committer.commit = (...args) => commit(...args).then(() => outcome.promise);
      world.onClose(() => jest.restoreAllMocks());
      await world.pass(HOUR);
      jest.restoreAllMocks();
      world.memory!.stop();
      await first.close();
      world.memory!.start();
      expect(hours).toEqual([]);

      const second = await start(world, { ...HOURLY, missed: 'skip' }, record);
      await world.memory!.idle();
      await second.close();
      await start(world, HOURLY, record);
      await world.pass(HOUR);
      expect(hours).toEqual([1, 2]);
    });

    test('sends no tick again after a shutdown that began before its transaction was confirmed', async () => {
      const { hours, record } = await halfPast(world);
      const first = await start(world, HOURLY, record);
      const { committer } = first.app.get(tokenOf('Runtime')).services;
      const commit = committer.commit.bind(committer);
      const outcome = deferred();
      committer.commit = (...args) => commit(...args).then(() => outcome.promise);
      await world.pass(HOUR);
      const closed = first.close();
      await sleep(50);
      outcome.resolve();
      await closed;

      await start(world, HOURLY, record);
      await world.pass(HOUR);
      expect(hours).toEqual([1, 2]);
    });

    test('goes on after each of its queues is deleted', async () => {
      const { hours, record } = await halfPast(world);
      const { app } = await start(world, HOURLY, record);
      for (const queue of ['report', 'warren.v2.state.report', 'warren.v2.state-copy.report']) {
        await world.pass(HOUR);
        world.memory!.deleteQueue(queue);
      }
      await world.pass(HOUR);
      expect(hours).toEqual([1, 2, 3, 4]);
      expect(Object.values(await app.get(RabbitHealthIndicator).check('rabbit'))).toMatchObject([{ status: 'up' }]);
    });

    test.each([
      [{ cron: '61 * * * *' }, 'cron "61 * * * *" is not valid'],
      [{ cron: '* * * *' }, 'Give five fields'],
      [{ cron: '2030-01-01T00:00:00' }, 'is not valid'],
      [{ cron: '0 0 30 2 *' }, 'never comes'],
      [{ cron: undefined }, 'cron is required'],
      [{ timeZone: 'Europe/Atlantis' }, 'timeZone "Europe/Atlantis" is not known'],
      [{ missed: 'some' }, 'missed must be one of'],
      [{ concurrency: 2 }, 'concurrency is not an option'],
      [{ queue: { name: 'report', partitions: 2 } }, 'queue.partitions is not an option'],
      [{ queue: 'q'.repeat(240) }, "A tick's id"],
    ])('with %j fails start-up by name', async (options, problem) => {
      const error = await start(world, { ...HOURLY, ...options }, () => {}).catch((thrown) => thrown);
      expect(error.message).toMatch(/^\w+\.\w+ \(@CronConsumer\): /);
      expect(error.message).toContain(problem);
    });

    test.each([
      [QueueConsumer('report'), 'cannot share a queue'],
      [CronConsumer({ ...HOURLY, cron: '5 * * * *' }), 'both take every message'],
    ])('shares its queue with no other method', async (other, problem) => {
      await expect(start(world, HOURLY, () => {}, other)).rejects.toThrow(problem);
    });
  },
  { only: (world) => !world.node },
);
