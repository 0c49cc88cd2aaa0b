import { expect, test } from '@jest/globals';
import { Catch, Controller, Inject, Scope, UseFilters } from '@nestjs/common';
import { CONTEXT, Ctx, EventPattern, MessagePattern, Payload, RmqContext, Transport } from '@nestjs/microservices';
import { DeadLetter, DeadLetterConsumer, QueueConsumer, RabbitContext } from 'nestjs-warren';
import { EMPTY, lastValueFrom, mergeMap, throwError, timer } from 'rxjs';
import { controllerWith } from '../support/handlers.js';
import { deferred } from '../support/waiting.js';
import { describeOnBrokers } from '../support/world.js';
import { clients, outcomeOf, servers } from './nest-sides.js';

@Catch()
class OnlyLogs {
  catch() {
    return EMPTY;
  }
}

describeOnBrokers('the patterns option', (world) => {
  const emit = (pattern, data) => world.send('legacy', JSON.stringify({ pattern, data }));

  async function deadLetters({ client }, count: number) {
    await world.expectDepth('legacy.dlq', count);
    const letters = await client.deadLetters('legacy').peek();
    return letters.map(({ payload, deadLetter }) => [payload.data, deadLetter.attempts, deadLetter.error.message]);
  }

  /** Serves the event `work` with a function that gets the data, the channel and the message. */
  function serve(handle, patterns = {}) {
    @Controller()
    class Service {
      @EventPattern('work')
      @DeadLetter({ retry: [10, 10] })
      work(@Payload() data, @Ctx() context: RmqContext) {
        return handle(data, context.getChannelRef(), context.getMessage());
      }
    }
    return servers.ours(world, 'legacy', [Service], patterns);
  }

  /** What is left once the application has closed and the broker has taken back what it held. */
  async function expectLeft({ close }, count: number) {
    await close();
    await world.expectDepth('legacy', count);
  }

  test('on a quorum queue with a delivery limit, an event that keeps coming back is parked before the broker drops it', async () => {
    const calls: unknown[] = [];
    const start = () =>
      serve((data) => calls.push(data), { queue: { name: 'legacy', type: 'quorum', deliveryLimit: 20 } });
    await (await start()).close();
    await emit('work', 1);
    for (let crashes = 0; crashes < 15;) if (await world.raw((channel) => channel.get('legacy'))) crashes++;

    expect(await deadLetters(await start(), 1)).toEqual([[1, 1, 'It was requeued 15 times without an ack.']]);
    expect(calls).toEqual([]);
  });

  test('every handler of an event runs once, and those of other transports do not', async () => {
    const calls: string[] = [];

    @Controller()
    class Mail {
      @EventPattern({ event: 'created', of: 'order' })
      send(id) {
        calls.push(`mail ${id}`);
      }

      @EventPattern({ event: 'created', of: 'order' }, Transport.KAFKA)
      kafka(id) {
        calls.push(`kafka ${id}`);
      }
    }

    @Controller({ scope: Scope.REQUEST })
    class Audit {
      constructor(@Inject(CONTEXT) private readonly request) {}

      @EventPattern([{ of: 'order', event: 'created' }, 'deleted'], Transport.RMQ)
      record() {
        calls.push(`audit ${this.request.data}`);
      }
    }

    const service = await servers.ours(world, 'legacy', [Mail, Audit]);
    await emit({ of: 'order', event: 'created' }, 1);
    await emit('deleted', 2);
    await world.until(() => expect(calls.toSorted()).toEqual(['audit 1', 'audit 2', 'mail 1']));
    await expectLeft(service, 0);
    expect(calls).toHaveLength(3);
    expect(world.logger.problems).toEqual([]);
  });

  test('an event whose handler has not finished comes back after a lost connection', async () => {
    const runs: boolean[] = [];
    const release = deferred();
    const service = await serve((_data, _channel, { fields }) => {
      runs.push(fields.redelivered);
      return release.promise;
    });
    await emit('work', 1);
    await world.until(() => expect(runs).toEqual([false]));
    world.dropConnections();
    await world.until(() => expect(runs).toEqual([false, true]));
    release.resolve();
    await expectLeft(service, 0);
  });

  test('a failure is dead-lettered with its own error, however it is raised', async () => {
    @Controller()
    class Service {
      @EventPattern('throws')
      throws() {
        throw new Error('thrown');
      }

      @EventPattern('stream')
      stream() {
        return timer(1).pipe(mergeMap(() => throwError(() => new Error('streamed'))));
      }

      @EventPattern('filtered')
      @UseFilters(OnlyLogs)
      filtered() {
        throw new Error('swallowed');
      }

      @EventPattern('shared')
      first() {}

      @EventPattern('shared')
      async second() {
        throw new Error('second of two');
      }

      @MessagePattern('message')
      message() {
        throw new Error('emitted to a message handler');
      }
    }

    const service = await servers.ours(world, 'legacy', [Service], { concurrency: 1 });
    for (const pattern of ['throws', 'stream', 'filtered', 'shared', 'message']) await emit(pattern, pattern);
    expect(await deadLetters(service, 5)).toEqual([
      ['throws', 1, 'thrown'],
      ['stream', 1, 'streamed'],
      ['filtered', 1, 'swallowed'],
      ['shared', 1, 'second of two'],
      ['message', 1, 'emitted to a message handler'],
    ]);
    await expectLeft(service, 0);
  });

  test('@DeadLetter retries an event, and a replay runs it again', async () => {
    let runs = 0;
    const service = await serve(() => {
      if (++runs <= 3) throw new Error(`run ${runs}`);
    });
    await emit('work', 7);
    expect(await deadLetters(service, 1)).toEqual([[7, 3, 'run 3']]);
    await service.client.deadLetters('legacy').replay();
    await world.until(() => expect(runs).toBe(4));
    await expectLeft(service, 0);
    await world.expectDepth('legacy.dlq', 0);
  });

  test("each method has its own retry rules, and its class's where it has none", async () => {
    @Controller()
    @DeadLetter({ retry: [10] })
    class Service {
      @EventPattern('inherits')
      inherits() {
        throw new Error('a');
      }

      @EventPattern('never')
      @DeadLetter({ retryIf: () => false })
      never() {
        throw new Error('b');
      }
    }

    const service = await servers.ours(world, 'legacy', [Service]);
    await emit('never', 'never');
    await emit('inherits', 'inherits');
    expect(await deadLetters(service, 2)).toEqual([
      ['never', 1, 'b'],
      ['inherits', 2, 'a'],
    ]);
  });

  test('our own decorators work beside the patterns, and @DeadLetterConsumer gets the envelope', async () => {
    const seen: unknown[] = [];

    @Controller()
    class Service {
      @EventPattern('work')
      work() {
        throw new Error('declined');
      }

      @DeadLetterConsumer('legacy')
      failed(@Payload() envelope, @Ctx() { deadLetter }: RabbitContext) {
        seen.push([envelope, deadLetter?.error?.message]);
      }

      @QueueConsumer('modern')
      modern(@Payload() data) {
        seen.push(data);
      }
    }

    const { client } = await servers.ours(world, 'legacy', [Service]);
    await client.publish('modern', 'bare');
    await world.until(() => expect(seen).toEqual(['bare']));
    await emit('work', 1);
    await world.until(() => expect(seen).toEqual(['bare', [{ pattern: 'work', data: 1 }, 'declined']]));
  });

  test('an unknown pattern or a body with no envelope is parked, and holds up nothing', async () => {
    const seen: unknown[] = [];
    const controllers = [controllerWith(EventPattern('work'), (data) => void seen.push(data))];
    const options = { patterns: { queue: 'legacy', prefetch: 1 }, unclaimedTimeout: 0 };
    const { client } = await world.start({ controllers, options });
    await emit('unknown', 1);
    await world.send('legacy', 'not json');
    await world.send('legacy', '{"specversion":"1.0","data":2}');
    await emit('work', 3);
    await world.until(() => expect(seen).toEqual([3]));
    await world.expectDepth('legacy.dlq', 3);
    expect((await client.deadLetters('legacy').peek()).map(({ deadLetter }) => deadLetter.error?.message)).toEqual([
      expect.stringContaining('No handler has the pattern "unknown"'),
      expect.stringContaining('not valid JSON'),
      expect.stringContaining("not Nest's envelope"),
    ]);
  });

  test.each(['on-success', 'manual'])("the channel's ack, nack and reject settle once, with ack: %s", async (ack) => {
    const runs: string[] = [];
    const actions = {
      'ack twice': (channel, message) => [channel.ack(message), channel.ack(message)],
      drop: (channel, message) => channel.nack(message, false, false),
      reject: (channel, message) => channel.reject(message, false),
      'requeue once': (channel, message) => channel[message.fields.redelivered ? 'ack' : 'reject'](message),
      'requeue for ever': (channel, message) => channel.nack(message),
    };
    const service = await serve(
      (name, channel, message) => {
        runs.push(name);
        actions[name](channel, message);
      },
      { ack },
    );
    for (const name of Object.keys(actions)) await emit('work', name);

    expect(await deadLetters(service, 3)).toEqual([
      ['drop', 1, expect.any(String)],
      ['reject', 1, expect.any(String)],
      ['requeue for ever', 3, expect.stringContaining('all 3 attempts are used')],
    ]);
    await expectLeft(service, 0);
    expect(Object.keys(actions).map((name) => runs.filter((run) => run === name).length)).toEqual([1, 1, 1, 2, 3]);
  });

  test("with ack: 'manual', an event is the handler's to settle after it has returned", async () => {
    const held: (() => void)[] = [];
    const service = await serve((_data, channel, message) => void held.push(() => channel.ack(message)), {
      ack: 'manual',
    });
    for (const id of [1, 2]) await emit('work', id);
    await world.until(() => expect(held).toHaveLength(2));
    held[1]!();
    await expectLeft(service, 1);
    expect((await world.take('legacy'))[0]!.json.data).toBe(1);
  });

  test("with ack: 'manual', allUpTo, ackAll and nackAll settle the events that the handler holds", async () => {
    const messages: object[] = [];
    let channel;
    const service = await serve(
      (_data, given, message) => {
        channel = given;
        messages.push(message);
      },
      { ack: 'manual' },
    );
    const receive = async (...ids: number[]) => {
      for (const id of ids) await emit('work', id);
      await world.until(() => expect(messages).toHaveLength(ids.at(-1)! + 1));
    };

    await receive(0, 1, 2, 3, 4, 5);
    channel.ack(messages[1], true);
    channel.nack(messages[3], true, false);
    channel.ackAll();
    await receive(6, 7);
    channel.nackAll(false);
    await receive(8);
    expect((await deadLetters(service, 4)).map(([id]) => id)).toEqual([2, 3, 6, 7]);
    await expectLeft(service, 1);
  });

  test('any other use of the channel fails with an error that says what to use', async () => {
    const service = await serve((data, channel, message) =>
      data === 'publish' ? channel.sendToQueue('other', message.content) : channel.ack({ ...message }),
    );
    await emit('work', 'publish');
    await world.expectDepth('legacy.dlq', 1);
    await emit('work', 'copy');
    expect((await deadLetters(service, 2)).map(([, , message]) => message)).toEqual([
      expect.stringMatching(/sendToQueue.*RabbitClient/),
      expect.stringContaining('context.getMessage()'),
    ]);
  });

  test('a filter that only logs leaves the caller with an error that tells nothing', async () => {
    @Controller()
    class Service {
      @MessagePattern('work')
      @UseFilters(OnlyLogs)
      work() {
        throw Object.assign(new Error('secret'), { password: 'secret' });
      }
    }

    await servers.ours(world, 'legacy', [Service]);
    const { error } = await outcomeOf((await clients.ours(world, 'legacy')).send('work', 1));
    expect(error).toEqual({ status: 'error', message: 'Internal server error' });
  });

  test('a request is answered once and never dead-lettered, whatever its handler does with the channel', async () => {
    let runs = 0;

    @Controller()
    class Service {
      @MessagePattern('work')
      @DeadLetter({ retry: [10] })
      work(@Payload() action, @Ctx() context: RmqContext) {
        runs++;
        if (action === 'throw') throw new Error('secret');
        if (action !== 'nothing') context.getChannelRef()[action](context.getMessage());
        return action;
      }
    }

    const service = await servers.ours(world, 'legacy', [Service], { ack: 'manual', prefetch: 1 });
    const proxy = await clients.ours(world, 'legacy');
    for (const action of ['ack', 'nack', 'reject', 'nothing'])
      expect(await lastValueFrom(proxy.send('work', action))).toBe(action);
    expect((await outcomeOf(proxy.send('work', 'throw'))).error.message).toBe('Internal server error');
    await expectLeft(service, 0);
    expect(runs).toBe(5);
    expect((await world.exists('legacy.dlq')) ? await world.depth('legacy.dlq') : 0).toBe(0);
  });
});
