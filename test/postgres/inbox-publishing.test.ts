// Which transaction a message belongs to, when it is published in or near an @Inbox handler.
import { expect, test } from '@jest/globals';
import { Catch, Controller, Injectable, UseFilters, UseInterceptors } from '@nestjs/common';
import { metrics } from '@opentelemetry/api';
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import { DeadLetter, DelayedPublish, getRabbitClientToken, QueueConsumer, RabbitModule } from 'nestjs-warren';
import { defineEvent } from 'nestjs-warren/contracts';
import { Inbox } from 'nestjs-warren/postgres';
import PQueue from 'p-queue';
import { from, lastValueFrom } from 'rxjs';
import { z } from 'zod';
import { controllerWith, fail, range, recorder } from '../support/handlers.js';
import { inMemory, withPostgres } from '../support/postgres/suites.js';
import { deferred, failureOf } from '../support/waiting.js';
import { inbox } from './inbox-suite.js';

const describeWithPostgres = withPostgres();
const options = { queues: ['out'] };
const BOTH_CURES = /context\.publish.*outbox: false/;
const Positive = defineEvent({ routingKey: 'out', schema: z.int().refine(async (n) => n > 0) });
const note = (context, text) => context.transaction.query('insert into notes (text) values ($1)', [text]);

/** A filter that runs `react` with the handler's context. */
function filter(react) {
  @Catch()
  class Filter {
    catch(_error, host) {
      return from(Promise.resolve(react(host.switchToRpc().getContext())));
    }
  }
  return UseFilters(new Filter());
}

describeWithPostgres(
  'publishing near an @Inbox handler',
  (world, site) => {
    const idle = () => world.memory!.idle({ timeout: '20s' });
    const payloadsIn = (queue) => world.memory!.messages(queue).map(({ payload }) => payload);

    test('each way to publish says where it belongs', async () => {
      const handle = async (isGood, context) => {
        const outbox = context.transaction;
        void context.publish('out', `not awaited ${isGood}`, { outbox: undefined });
        await client.transaction((batch) => batch.publish('out', `batch ${isGood}`, { outbox }));
        await client.publish('out', `direct ${isGood}`, { outbox: false });
        await context.publish('out', `alone ${isGood}`, { outbox: true });
        return isGood ? 'delayed' : fail();
      };
      const delayed = DelayedPublish({ routingKey: 'out', delay: '1h' });
      const { client } = await site.start({ options, controllers: inbox(handle, {}, delayed) });

      for (const isGood of [false, true]) await client.publish('q', isGood);
      await idle();
      expect(await site.count('outbox_delayed')).toBe(1);
      await world.memory!.advance('61m');

      const always = ['alone false', 'alone true', 'direct false', 'direct true'];
      expect(payloadsIn('out').sort()).toEqual([...always, 'batch true', 'delayed', 'not awaited true'].sort());
    });

    test.each([undefined, true])('a call that does not say is refused, where the default is %s', async (outbox) => {
      @Injectable()
      class Reminders {
        @DelayedPublish({ routingKey: 'out', delay: 1 })
        async remind() {
          return 1;
        }
      }
      const refusals: string[] = [];
      const handle = async () => {
        const calls = [
          client.publish('out', 1),
          client.publish(Positive, 1),
          client.cancel('m'),
          client.cancel({ delayKey: 'k' }),
          client.transaction((batch) => batch.publish('out', 1)),
          lastValueFrom(app.get('proxy').emit('out', 1)),
          app.get(getRabbitClientToken('other')).publish('out', 1),
          app.get(Reminders).remind(),
        ];
        for (const { message } of await Promise.all(calls.map(failureOf))) refusals.push(message);
      };
      const { app, client } = await site.start({
        options: { ...options, defaults: { publish: { outbox } } },
        imports: [
          RabbitModule.forRoot({ name: 'other', ...world.connection }),
          RabbitModule.registerClient({ name: 'proxy' }),
        ],
        providers: [Reminders],
        controllers: inbox(handle),
      });

      await client.publish('q', 1);
      await world.memory!.advance('1m');

      expect(refusals).toEqual(Array(8).fill(expect.stringMatching(BOTH_CURES)));
      expect(payloadsIn('out')).toEqual([]);
    });

    test.each([true, false])('after the handler, only the client works, when its success is %s', async (isGood) => {
      const later = deferred();
      let outcomes;
      const handle = async (_payload, context) => {
        const outbox = context.transaction;
        outcomes = later.promise.then(() =>
          Promise.allSettled([
            client.publish('out', 'client'),
            client.cancel('m'),
            context.publish('out', 'context'),
            client.publish('out', 'old transaction', { outbox }),
          ]),
        );
        if (!isGood) fail();
      };
      const { client } = await site.start({ options, controllers: inbox(handle) });
      await client.publish('q', 1);
      await idle();

      later.resolve();

      expect((await outcomes).map(({ status }) => status)).toEqual(['fulfilled', 'fulfilled', 'rejected', 'rejected']);
      await idle();
      expect(payloadsIn('out')).toEqual(['client']);
    });

    test("a late branch does not join the next handler's transaction on the same connection", async () => {
      let first;
      const handle = async (_payload, context) => {
        first ??= { context, outbox: context.transaction };
        if (first.context === context) fail();
        await failureOf(first.context.publish('out', 'late'));
        await failureOf(client.publish('out', 'late', { outbox: first.outbox }));
        await context.publish('out', 'second');
      };
      const { client } = await site.start({ options, poolSize: 1, controllers: inbox(handle) });

      for (const n of range(2)) await client.publish('q', n);
      await idle();

      expect([payloadsIn('out'), payloadsIn('q.dlq')]).toEqual([['second'], [0]]);
    });

    test('two handlers publish through one p-queue, and the first fails', async () => {
      const tasks = new PQueue({ concurrency: 1 });
      const [secondIsQueued, secondIsPublished] = [deferred(), deferred()];
      const firstIsQueued = deferred();
      const handle = async (name, context) => {
        if (name === 'second') await firstIsQueued.promise;
        const published = tasks.add(async () => {
          await secondIsQueued.promise;
          await context.publish('out', name);
        });
        (name === 'first' ? firstIsQueued : secondIsQueued).resolve();
        await published;
        if (name === 'second') return secondIsPublished.resolve();
        await secondIsPublished.promise;
        fail();
      };
      const { client } = await site.start({ options, controllers: inbox(handle) });

      for (const name of ['first', 'second']) await client.publish('q', name);
      await idle();

      expect([payloadsIn('out'), payloadsIn('q.dlq')]).toEqual([['second'], ['first']]);
    });

    test.each(['controllers', 'providers'])(
      "on %s, @DelayedPublish commits with its own handler, even in another's async context and with no @Ctx",
      async (list) => {
        const tasks = new PQueue({ concurrency: 1 });
        const bothAreQueued = deferred();
        const queueing = {
          intercept(host, next) {
            const ran = tasks.add(() => bothAreQueued.promise.then(() => lastValueFrom(next.handle())));
            if (tasks.size > 0) bothAreQueued.resolve();
            return from(ran.then(() => tasks.onIdle()).then(() => host.getArgByIndex(0) === 'bad' && fail()));
          },
        };
        @Controller()
        class Handlers {
          @QueueConsumer('q')
          @Inbox()
          @UseInterceptors(queueing)
          @DelayedPublish({ routingKey: 'out', delay: '1h' })
          handle(payload, suffix = '!') {
            return payload + suffix;
          }
        }
        const { client } = await site.start({ options, [list]: [Handlers] });

        for (const pair of [
          ['bad', 'good'],
          ['good', 'bad'],
        ]) {
          await Promise.all(pair.map((payload) => client.publish('q', payload)));
          await idle();
        }
        await world.memory!.advance('61m');

        expect(payloadsIn('out')).toEqual(['good!', 'good!']);
      },
    );

    test('@DelayedPublish on a connection without the database is refused at start-up', async () => {
      const delayed = DelayedPublish({ routingKey: 'out', delay: '1h', connection: 'other' });
      const imports = [RabbitModule.forRoot({ name: 'other', ...world.connection })];
      await expect(site.start({ imports, controllers: inbox(() => 1, {}, delayed) })).rejects.toThrow(
        'cannot commit with @Inbox',
      );
    });

    test("an exception filter's notice is sent through the client, and refused through the context", async () => {
      let refusal;
      const notify = filter(async (context) => {
        await client.publish('out', 'notice');
        refusal = await failureOf(context.publish('out', 'rolled back'));
        await context.publish('out', 'apart', { outbox: false });
      });
      const { client } = await site.start({ options, controllers: inbox(() => fail(), {}, notify) });

      await client.publish('q', 1);
      await idle();

      expect(refusal.message).toContain('outbox: false');
      expect([payloadsIn('out'), payloadsIn('q.dlq')]).toEqual([['notice', 'apart'], [1]]);
    });

    test('a handler writes and throws, and a filter acks: rolled back and acked', async () => {
      const handle = recorder(async (acksFirst, context) => {
        await note(context, 'undone');
        await context.publish('out', 'undone');
        if (acksFirst) context.ack();
        fail();
      });
      const more = [filter((context) => context.ack()), DeadLetter({ retry: ['1m'] })];
      const { client, close } = await site.start({ options, controllers: inbox(handle, {}, ...more) });

      for (const acksFirst of [false, true]) await client.publish('q', acksFirst);
      await world.memory!.advance('2m');
      await close();

      expect(handle.calls).toHaveLength(2);
      expect([await site.notes(), await site.count('inbox')]).toEqual([[], 0]);
      expect(['q', 'q.dlq', 'out'].flatMap(payloadsIn)).toEqual([]);
    });

    test('middleware is outside the transaction, so its context.publish has to say so', async () => {
      const refusals: Error[] = [];
      const middleware = {
        async receive(context, next) {
          refusals.push(await failureOf(context.publish('out', 'before')));
          await next();
          refusals.push(await failureOf(context.publish('out', 'after')));
          await context.publish('out', 'apart', { outbox: false });
        },
      };
      const { client } = await site.start({
        options: { ...options, middleware: [middleware] },
        controllers: inbox(() => {}),
      });

      await client.publish('q', 1);
      await idle();

      expect(refusals).toHaveLength(2);
      expect(payloadsIn('out')).toEqual(['apart']);
    });

    test('a handler that ends the transaction itself fails', async () => {
      const { client } = await site.start({
        controllers: inbox((_, context) => context.transaction.query('rollback')),
      });
      await client.publish('q', 1);
      await idle();
      expect((await client.deadLetters('q').peek())[0].deadLetter!.error!.message).toContain('Leave that to @Inbox');
    });

    test('outbox: true keeps a message while the broker is away, and writes nothing that it has refused', async () => {
      const { client, db } = await site.start({ options, poolSize: 1 });
      world.goAway();

      await client.publish(Positive, 1, { outbox: true });
      await client.transaction((batch) => [2, 3].forEach((n) => batch.publish('out', n, { outbox: true })));
      await failureOf(client.publish(Positive, -1, { outbox: true }));
      await site.query(`alter table warren.warren_outbox add check (body <> '5')`);
      const halfBad = client.transaction((batch) => [4, 5].forEach((n) => batch.publish('out', n, { outbox: true })));
      expect(await failureOf(halfBad)).toMatchObject({ outcome: 'not-sent' });
      // The pool's only connection is taken until the call has given up.
      const late = await db.transaction(() => failureOf(client.publish('out', 6, { outbox: true, timeout: 20 })));
      expect(late).toMatchObject({ outcome: 'not-sent' });
      world.comeBack();

      await site.drained();
      expect(payloadsIn('out')).toEqual([1, 2, 3]);
    });

    test('context.publish without @Inbox is an ordinary publish, until the handler has ended', async () => {
      const handle = recorder(async (n, context) => {
        await context.publish(Positive, n);
        await expect(context.publish(Positive, -n)).rejects.toMatchObject({ name: 'ContractError' });
        await expect(context.publish('out', n, { outbox: true })).rejects.toThrow('needs a database');
        fail(new Error('after publishing'));
      });
      const { client } = await world.start({ options, controllers: [controllerWith(QueueConsumer('q'), handle)] });

      await client.publish('q', 1);
      await idle();

      expect((await client.deadLetters('q').peek())[0].deadLetter!.error!.message).toBe('after publishing');
      await expect(handle.calls[0].context.publish('out', 2)).rejects.toThrow('Use client.publish');
      expect(payloadsIn('out')).toEqual([1]);
    });

    test('duplicates are counted by queue', async () => {
      const reader = new (class extends MetricReader {
        async onShutdown() {}
        async onForceFlush() {}
      })();
      metrics.setGlobalMeterProvider(new MeterProvider({ readers: [reader] }));
      world.onClose(() => metrics.disable());
      const { client } = await site.start({ controllers: inbox(() => {}) });

      for (const messageId of ['a', 'a', 'b', 'a']) await client.publish('q', 1, { messageId });
      await idle();

      const all = (await reader.collect()).resourceMetrics.scopeMetrics.flatMap((scope) => scope.metrics);
      expect(all.find(({ descriptor }) => descriptor.name === 'warren.inbox.duplicates')!.dataPoints).toMatchObject([
        { value: 2, attributes: { 'messaging.destination.name': 'q' } },
      ]);
    });
  },
  inMemory,
);
