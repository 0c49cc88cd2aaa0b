import { expect, test } from '@jest/globals';
import { Controller } from '@nestjs/common';
import { Ctx, Payload } from '@nestjs/microservices';
import { DeadLetter, DelayedPublish, QueueConsumer, RabbitContext, RpcHandler } from 'nestjs-warren';
import { describeOnBrokers } from '../support/world.js';

describeOnBrokers('the four decorators', (world) => {
  test('consume, retry, dead-letter, delay and answer in one application, with nothing in the log but the failures', async () => {
    const attempts: unknown[] = [];
    const expired: unknown[] = [];

    @Controller()
    class Orders {
      @QueueConsumer({ queue: 'payments', exchange: 'orders', routingKey: 'order.created' })
      @DeadLetter({ retry: [100, 200] })
      charge(@Payload() order, @Ctx() { attempt, exchange, routingKey }: RabbitContext) {
        attempts.push([order.id, attempt, exchange, routingKey]);
        throw new Error('declined');
      }

      @QueueConsumer({ queue: 'timers', exchange: 'orders', routingKey: 'order.created' })
      @DelayedPublish({ exchange: 'orders', routingKey: 'order.expired', delay: 320 })
      schedule(@Payload() order) {
        return { id: order.id };
      }

      @QueueConsumer({ queue: 'timers', exchange: 'orders', routingKey: 'order.expired' })
      expire(@Payload() order) {
        expired.push(order);
      }

      @RpcHandler('stock.reserve')
      reserve(@Payload() item) {
        return { reserved: item.sku };
      }
    }

    const { client, close } = await world.start({ controllers: [Orders] });
    expect(await client.request('stock.reserve', { sku: 'a' })).toEqual({ reserved: 'a' });
    await client.publish('order.created', { id: 7 }, { exchange: 'orders' });
    await world.pass(320);

    await world.expectDepth('payments.dlq', 1);
    await world.until(() => expect(expired).toEqual([{ id: 7 }]));
    expect(attempts).toEqual([1, 2, 3].map((attempt) => [7, attempt, 'orders', 'order.created']));
    const [letter] = await client.deadLetters('payments').peek();
    expect(letter).toMatchObject({
      payload: { id: 7 },
      deadLetter: { reason: 'rejected', queue: 'payments', attempts: 3, error: { name: 'Error', message: 'declined' } },
    });

    await close();
    await world.expectDepth('payments', 0);
    await world.expectDepth('payments.dlq', 1);
    expect(world.logger.problems).toEqual([
      expect.stringMatching(/Orders\.charge failed .* attempt 1: Error: declined — retrying in 100ms/),
      expect.stringMatching(/attempt 2: Error: declined — retrying in 200ms/),
      expect.stringMatching(/attempt 3: Error: declined — dead-lettered to queue "payments.dlq"/),
    ]);
  });
});
