import { expect, test } from '@jest/globals';
import { range } from '../support/handlers.js';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers(
  'the test kit lets no test pass by mistake:',
  (world) => {
    const broker = () => world.memory!;
    const ledger = { name: 'ledger', partitions: 3, bindings: [{ exchange: 'bank' }] };

    test('the one name of a queue with partitions shows what waits in each of them', async () => {
      const { client } = await world.start({ options: { queues: [ledger, 'ledger-2'] } });
      for (const id of range(12)) await client.publish('k', id, { exchange: 'bank', partitionKey: id });
      await client.publish('ledger', 12);
      await client.publish('ledger-2', 13);

      const waiting = broker().messages<number>('ledger');

      expect(waiting.map(({ payload }) => payload).sort((a, b) => a - b)).toEqual(range(13));
    });

    test('deleting a misspelt queue fails, and lists the names that the application gave', async () => {
      await world.start({ options: { queues: [ledger] } });

      expect(() => broker().deleteQueue('leger')).toThrow(/no queue "leger". It has .*"ledger"/);
      expect(() => broker().deleteQueue('leger')).not.toThrow('v1.part');
    });

    test('a misspelt option of idle or advance is refused', async () => {
      const misspelt = { timout: '1m' } as never;

      await expect(broker().idle(misspelt)).rejects.toThrow('timout is not an option');
      await expect(broker().advance('1s', misspelt)).rejects.toThrow('timout is not an option');
    });
  },
  { only: (world) => !world.node },
);
