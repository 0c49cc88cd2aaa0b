// A node that is killed within a second of making a quorum queue restarts with that queue empty. Making another queue
// saves the one before it, so each case needs a kill of its own.
import { beforeEach, expect, test } from '@jest/globals';
import { QueueConsumer } from 'nestjs-warren';
import { controllerWith, recorder } from '../support/handlers.js';
import { describeOnVersions } from '../support/rabbit/suites.js';
import { REAL_SAVE_TIME, setSaveTime } from '../support/save-time.js';
import { describeOnBrokers } from '../support/world.js';
import { NODE_START, onRabbit, PATIENCE, privateWorld } from './support.js';

describeOnVersions('a node that is killed as soon as a publish has resolved', (version) => {
  const world = privateWorld(() => ({ version }));
  beforeEach(() => setSaveTime(REAL_SAVE_TIME));

  async function killAndRestart() {
    await world.node.kill();
    await world.node.start();
  }

  test(
    'keeps a delayed message whose queue was made for it',
    async () => {
      const handle = recorder();
      const { client } = await world.start({ controllers: [controllerWith(QueueConsumer('jobs'), handle)] });
      await client.publish('jobs', 'first');
      await client.publish('jobs', 'delayed', { delay: '6s' });
      await killAndRestart();
      await world.until(() => expect(handle.payloads()).toContain('delayed'), PATIENCE);
    },
    NODE_START,
  );

  test(
    'keeps a message in a queue that another application has just made',
    async () => {
      // Every application makes the due queue, and `jobs` must be the last to be made.
      await world.start();
      await world.until(() => world.exists('warren.v2.due'));
      await world.declareQueue('jobs', { 'x-queue-type': 'quorum' });
      const { client } = await world.start({ transport: false });
      await client.publish('jobs', 1);
      await killAndRestart();
      await world.expectDepth('jobs', 1);
    },
    NODE_START,
  );
});

describeOnBrokers(
  'an application that closes while its queues are young',
  (world) => {
    beforeEach(() => setSaveTime(REAL_SAVE_TIME));

    test('leaves no original behind of a message that it has forwarded', async () => {
      await world.declareQueue('old');
      await world.send('old', '1');
      const { close } = await world.start({ options: { queues: [{ name: 'new', replaces: 'old' }], drainTimeout: 1 } });
      await world.expectDepth('new', 1);

      await close();

      expect([await world.depth('old'), await world.depth('new')]).toEqual([0, 1]);
    });
  },
  onRabbit,
);
