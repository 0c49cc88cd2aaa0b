import { expect, test } from '@jest/globals';
import { Controller } from '@nestjs/common';
import { EventPattern } from '@nestjs/microservices';
import {
  ConfigurationError,
  DeadLetter,
  DeadLetterConsumer,
  DelayedPublish,
  getRabbitClientToken,
  QueueConsumer,
  RabbitModule,
  rabbitTransport,
  RpcHandler,
} from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';
import { controllerOf, controllerWith, recorder } from '../support/handlers.js';
import { failureOf } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';

const consumer = (options) => QueueConsumer({ queue: 'q', ...options });
const queue = (options) => consumer({ queue: { name: 'q', ...options } });

describeOnBrokers(
  'wrong options fail start-up before anything is declared',
  (world) => {
    async function refusal(definition) {
      const error = await failureOf(world.start(definition));
      expect(error).toBeInstanceOf(ConfigurationError);
      expect(world.memory!.queues()).toEqual([]);
      return error.message;
    }

    test.each([
      { database: 'postgres://app:secret@db/shop' },
      { database: 'host=db password=secret' },
      { heartbeat: 'amqp://app:secret@broker' },
    ])('and show no password of %j', async (options) => {
      const message = await refusal({ options });
      expect(message).toContain('got a connection string');
      expect(message).not.toContain('secret');
    });

    test.each<[RegExp, ...MethodDecorator[]]>([
      [/routingkey is not an option. The options are .*routingKey/, consumer({ routingkey: 'a' })],
      [/queue is required/, QueueConsumer({} as never)],
      [/must be an object; got undefined/, QueueConsumer(undefined as never)],
      [/prefetch must be a whole number from 1 to 65535; got 0/, consumer({ prefetch: 0 })],
      [/concurrency 9 cannot be reached with prefetch 2/, consumer({ prefetch: 2, concurrency: 9 })],
      [/batch of 50 can never fill/, consumer({ prefetch: 10, batch: { size: 50, wait: 1 } })],
      [/batch and orderBy/, consumer({ batch: { size: 5, wait: 1 }, orderBy: String })],
      [/timeout must be .*got 'soon'/, consumer({ timeout: 'soon' })],
      [/needs a name, or exclusive/, consumer({ queue: {} })],
      [/bound to none. Add exchange/, consumer({ routingKey: 'a' })],
      [
        /fanout exchange "e" ignores routingKey/,
        consumer({ exchange: { name: 'e', type: 'fanout' }, routingKey: 'a' }),
      ],
      [/topic exchange "e" ignores headers/, consumer({ exchange: { name: 'e', type: 'topic' }, headers: { a: 1 } })],
      [
        /direct exchange "e" would take the wildcard/,
        consumer({ exchange: { name: 'e', type: 'direct' }, routingKey: 'a.*' }),
      ],
      [/whole word/, consumer({ exchange: 'e', routingKey: 'order*' })],
      [/more than two #/, consumer({ exchange: 'e', routingKey: '#.a.#.b.#' })],
      [/quorum queue does not support maxPriority/, queue({ type: 'quorum', maxPriority: 3 })],
      [/quorum queue does not support exclusive/, queue({ arguments: { 'x-queue-type': 'quorum' }, exclusive: true })],
      [
        /quorum queue does not support overflow/,
        queue({ type: 'quorum', maxLength: 1, overflow: 'reject-publish-dlx' }),
      ],
      [/Only quorum queues have a deliveryLimit/, queue({ maxPriority: 3, deliveryLimit: 3 })],
      [/overflow does nothing without maxLength/, queue({ overflow: 'drop-head' })],
      [/deadLetterRoutingKey needs a deadLetterExchange/, queue({ deadLetterRoutingKey: 'k' })],
      [/expires must be longer than zero/, queue({ expires: 0 })],
      [/messageTtl must be at most ten years/, queue({ messageTtl: '4000d' })],
      [/messageTtl and arguments\['x-message-ttl'\]/, queue({ messageTtl: 1, arguments: { 'x-message-ttl': 2 } })],
      [/reserves names/, queue({ name: 'amq.mine' })],
      [/dead-letter queue's name must be/, queue({ name: 'x'.repeat(254) })],
      [/retry must be a list of delays/, consumer({}), DeadLetter({ retry: 3 as never })],
      [/retry\[1\] must be/, consumer({}), DeadLetter({ retry: ['1s', -1] })],
      [/at most 1157 days/, consumer({}), DeadLetter({ retry: ['2000d'] })],
      [/allows one attempt/, consumer({ ack: 'on-delivery' }), DeadLetter({ retry: [1] })],
      [/routingKey needs an exchange/, consumer({}), DeadLetter({ routingKey: 'k' })],
      [/its own dead-letter queue/, consumer({}), DeadLetter({ queue: 'q' })],
      [
        /would come back to "q" for ever/,
        consumer({ exchange: 'e' }),
        DeadLetter({ exchange: 'e', routingKey: 'failed' }),
      ],
      [/@DeadLetter does nothing on an @RpcHandler/, RpcHandler('r'), DeadLetter()],
      [/@DeadLetter needs @QueueConsumer/, DeadLetter()],
      [/cannot share a method/, consumer({}), EventPattern('e')],
      [/cannot share a method/, EventPattern('e'), consumer({})],
      [/no connection named "other"; there is one with no name/, consumer({ connection: 'other' })],
      [/useFactory could not give the options/, QueueConsumer({ inject: ['MISSING'], useFactory: () => 'q' })],
      [/delay is required/, DelayedPublish({ routingKey: 'k' } as never)],
      [/@RpcHandler needs a queue/, RpcHandler({ exchange: 'e', routingKey: ['a', 'b'] })],
    ])('%s', async (expected, ...decorators) => {
      const message = await refusal({ controllers: [controllerWith(decorators)] });
      expect(message).toMatch(expected);
      expect(message).toContain('Handlers.handle');
    });

    test.each<[RegExp, MethodDecorator | MethodDecorator[], MethodDecorator | MethodDecorator[]]>([
      [
        /both take every message of queue "r". A request has one answer/,
        RpcHandler('r'),
        RpcHandler({ routingKey: 'r' }),
      ],
      [
        /both take the key "k" of exchange "e"/,
        RpcHandler({ queue: 'a', exchange: 'e', routingKey: 'k' }),
        RpcHandler({ queue: 'b', exchange: 'e', routingKey: 'k' }),
      ],
      [
        /both take the key "k"/,
        consumer({ exchange: 'e', routingKey: 'k' }),
        consumer({ exchange: 'e', routingKey: ['j', 'k'] }),
      ],
      [/cannot share a queue/, QueueConsumer('q'), RpcHandler('q')],
      [/prefetch is 2, but/, consumer({ prefetch: 1 }), consumer({ exchange: 'e', prefetch: 2 })],
      [/has maxLength 2 here and 1 in/, queue({ maxLength: 1 }), queue({ maxLength: 2 })],
      [
        /has type 'fanout' here and 'topic' in/,
        consumer({ exchange: { name: 'e', type: 'topic' } }),
        consumer({ queue: 'p', exchange: { name: 'e', type: 'fanout' } }),
      ],
      [/both take the dead letters of "q"/, DeadLetterConsumer('q'), DeadLetterConsumer('q')],
    ])('two methods: %s', async (expected, first, second) => {
      const message = await refusal({ controllers: [controllerOf({ first: [first], second: [second] })] });
      expect(message).toMatch(expected);
      expect([message.includes('Handlers.first'), message.includes('Handlers.second')]).toEqual([true, true]);
    });

    test.each([
      [/urls is not an option/, { urls: [] }],
      [/url must be a string/, { url: new URL('amqp://user:hunter2@localhost') }],
      [/must look like amqp:/, { url: 'http://user:hunter2@localhost' }],
      [/encodeURIComponent/, { url: 'amqp://user:1234/hunter2@localhost' }],
      [/one of several URLs/, { url: ['amqp://user:hunter2@localhost', 'memory://'] }],
      [/in the clear/, { url: 'amqp://user:hunter2@localhost', tls: {} }],
      [/topology must be one of/, { topology: 'assert' }],
      [/limits.headerSize must be/, { limits: { headerSize: 1e6 } }],
      [/needs a name/, { queues: [{ exclusive: true }] }],
    ])('the module: %s', async (expected, options) => {
      const message = await refusal({ options: { broker: undefined, ...options } });
      expect(message).toMatch(expected);
      expect(message).not.toContain('hunter2');
    });

    test('the module imported twice', async () => {
      expect(await refusal({ imports: [RabbitModule.forRoot({ appId: 'again' })] })).toMatch(/imported twice/);
    });

    test('but two named connections, and two controllers that inherit one method, are fine', async () => {
      const [main, other] = [recorder(), recorder()];
      const second = new MemoryBroker();
      const Handlers = controllerOf({
        main: [QueueConsumer('q'), main],
        other: [QueueConsumer({ queue: 'q', connection: 'other' }), other],
      });
      const heard: string[] = [];
      class Base {
        @QueueConsumer({ queue: { exclusive: true }, exchange: 'all' })
        hear() {
          heard.push(this.constructor.name);
        }
      }
      @Controller()
      class A extends Base {}
      @Controller()
      class B extends Base {}

      const moduleRef = await world.compile({
        controllers: [Handlers, A, B],
        imports: [RabbitModule.forRoot({ name: 'other', broker: second })],
      });
      const app = moduleRef.createNestApplication({ logger: world.logger });
      world.onClose(() => app.close());
      for (const name of [undefined, 'other']) app.connectMicroservice(rabbitTransport(name));
      await app.startAllMicroservices();
      await app.init();

      await app.get(getRabbitClientToken('other')).publish('q', 1);
      await app.get(getRabbitClientToken()).publish('k', 2, { exchange: 'all' });
      await Promise.all([second.idle(), world.memory!.idle()]);
      expect([main.payloads(), other.payloads(), heard.sort()]).toEqual([[], [1], ['A', 'B']]);
    });
  },
  { only: (world) => !world.node },
);
