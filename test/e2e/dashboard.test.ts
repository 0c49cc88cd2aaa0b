import { gzipSync } from 'node:zlib';
import { describe, expect, jest, test } from '@jest/globals';
import { Module, UnauthorizedException, VersioningType } from '@nestjs/common';
import { RabbitModule } from 'nestjs-warren';
import { RabbitDashboardModule } from 'nestjs-warren/dashboard';
import { MemoryBroker } from 'nestjs-warren/testing';
import { map } from 'rxjs';
import { MemoryChannel } from '../../lib/broker/memory/memory-channel.js';
import { DASHBOARD } from '../../lib/util/tuning/admin.js';
import { http, startDashboard } from '../support/dashboard.js';
import { newest } from '../support/rabbit/suites.js';
import { describeOnBrokers } from '../support/world.js';

const FAILURES = [{ error: 'Order 1 timed out' }, { error: 'The card is blocked' }, { error: 'Order 22 timed out' }];
const READS = ['session', 'overview', 'topology', 'letters', 'letter'];
const FILES = ['', '?asset=script', '?asset=styles', '?asset=icon'];

const everything = ({ matches }, verb = 'discard', filters = {}) => ({ verb, selection: { filters, matches } });

describeOnBrokers(
  'the dashboard',
  (world) => {
    function shareNoCounts() {
      const replaced = jest.replaceProperty(DASHBOARD, 'countsTtl', 0 as never);
      world.onClose(() => replaced.restore());
    }

    describe.each(['Express', 'Fastify'] as const)('on %s', (platform) => {
      test('asks authorize on every route, and is read-only unless that grants more', async () => {
        const verdicts = { reader: { user: 'reader' }, vague: { user: 'vague', canWrite: 'no' }, nameless: true };
        const authorize = async ({ headers: { who } }) => {
          if (who === 'expired') throw new UnauthorizedException();
          return verdicts[who];
        };
        const { url, call, fail } = await startDashboard(world, { platform, dashboard: { authorize } });
        await fail(FAILURES);
        const action = everything((await call('letters', {}, undefined, { who: 'reader' })).result);

        for (const file of FILES) expect((await http(url + file)).status).toBe(403);
        for (const api of READS) expect(await call(api)).toEqual({ status: 403, error: expect.any(String) });
        for (const who of ['nobody', 'reader', 'vague'])
          expect((await call('action', {}, action, { who })).status).toBe(403);
        expect((await http(url, { headers: { who: 'expired' } })).status).toBe(401);
        expect((await http(url, { headers: { who: 'nameless' } })).status).toBe(500);
        expect(await world.depth('payments.dlq')).toBe(3);
      });

      test('refuses what another site sends, even where CORS allows everything', async () => {
        const configure = (app) => app.enableCors({ origin: true, credentials: true });
        const { url, call, fail } = await startDashboard(world, { platform, configure });
        await fail(FAILURES);
        const action = everything((await call('letters')).result);
        const foreign = [
          { 'sec-fetch-site': 'cross-site' },
          { 'sec-fetch-site': 'same-site' },
          { origin: 'http://other.example', 'x-forwarded-host': 'other.example' },
          { origin: 'null' },
        ];

        for (const headers of foreign) {
          expect((await call('action', {}, action, headers)).status).toBe(403);
          expect((await call('letters', {}, undefined, headers)).status).toBe(403);
        }
        const form = { method: 'POST', headers: { 'content-type': 'text/plain' }, body: JSON.stringify(action) };
        expect((await http(`${url}?api=action&queue=payments`, form)).status).toBe(403);
        expect((await call('action')).status).toBe(405);
        expect(await world.depth('payments.dlq')).toBe(3);
        expect((await call('action', {}, action, { origin: new URL(url).origin })).result.done).toBe(3);
      });

      test('follows the global prefix and guards, and is left alone by interceptors and pipes', async () => {
        const configure = (app) => {
          app.setGlobalPrefix('api').enableVersioning({ type: VersioningType.URI, defaultVersion: '1' });
          app.useGlobalGuards({
            canActivate(context) {
              const request = context.switchToHttp().getRequest();
              request.user = 'from the guard';
              return !request.headers.banned;
            },
          });
          app.useGlobalInterceptors({ intercept: (_context, next) => next.handle().pipe(map((data) => ({ data }))) });
          app.useGlobalPipes({ transform: () => Promise.reject(new Error('piped')) });
        };
        const dashboard = { authorize: ({ user }) => ({ user }) };
        const { url, call } = await startDashboard(world, { platform, configure, dashboard, path: '/api/queues' });

        for (const file of FILES) expect([file, (await http(url + file)).status]).toEqual([file, 200]);
        const page = await http(url);
        expect(page.text).toMatch(/^<!doctype html>/);
        expect(page.headers['content-security-policy']).toMatch(
          /default-src 'none'; script-src 'self'; style-src 'self';/,
        );
        expect((await call('session')).result).toEqual({ user: 'from the guard', canWrite: false, connections: [''] });
        expect((await http(url, { headers: { banned: '1' } })).status).toBe(403);
        expect(world.logger.problems).toEqual([]);
      });

      test('replays an edited body of 200 kB, and logs who did it', async () => {
        const { call, fail, payments } = await startDashboard(world, { platform });
        await fail(FAILURES);
        const ids = [(await call('letters')).result.letters[1].id];
        const replay = (body) => call('action', {}, { verb: 'replay', selection: { ids }, body });
        const payload = { note: 'x'.repeat(200_000) };

        expect(await replay('{')).toMatchObject({ error: expect.stringContaining('not valid JSON') });
        expect((await replay(JSON.stringify(payload))).result).toMatchObject({ done: 1, asked: 1 });
        await world.until(() => expect(payments.handled).toEqual([{ payload, key: 'payment.requested' }]));
        expect(world.logger.text).toContain('user "support" replayed 1 dead letter of "payments" with an edited body');
      });
    });

    test('does not start without authorize, or with a wrong management URL, whose password it keeps', async () => {
      expect(() => RabbitDashboardModule.register({ path: 'queues' } as never)).toThrow('authorize is required');
      const module = RabbitDashboardModule.registerAsync({ path: 'queues', useFactory: () => ({}) as never });
      await expect(startDashboard(world, { module })).rejects.toThrow('authorize is required');
      const wrong = startDashboard(world, { dashboard: { management: 'ftp://user:s3cret@127.0.0.1' } });
      await expect(wrong).rejects.toThrow(/^(?!.*s3cret).*management must look like/);
    });

    test('takes its options from providers, and shows every connection', async () => {
      @Module({ providers: [{ provide: 'name', useValue: 'injected' }], exports: ['name'] })
      class Names {}
      const useFactory = (user: string) => ({ authorize: () => ({ user }) });
      const module = RabbitDashboardModule.registerAsync({
        path: 'queues',
        imports: [Names],
        inject: ['name'],
        useFactory,
      });
      const other = RabbitModule.forRoot({ name: 'audit', broker: new MemoryBroker(), queues: ['trail'] });
      const { call } = await startDashboard(world, { module, imports: [other] });

      expect((await call('session')).result).toMatchObject({ user: 'injected', connections: ['', 'audit'] });
      expect((await call('overview', { connection: 'audit' })).result.figures.queues).toMatchObject([
        { name: 'trail' },
      ]);
      expect((await call('overview', { connection: 'other' })).status).toBe(404);
    });

    test('is under 150 kB compressed', async () => {
      const { url } = await startDashboard(world);
      const files = await Promise.all(FILES.map((file) => http(url + file)));
      const size = files.reduce((sum, { text }) => sum + gzipSync(text).length, 0);

      expect(size).toBeGreaterThan(20_000);
      expect(size).toBeLessThan(150_000);
    });

    test('puts what is stalled first, marks what is local, and reports a lost broker', async () => {
      shareNoCounts();
      const { call, client, fail, server } = await startDashboard(world);
      await fail(FAILURES);
      const keyed = { queue: { name: 'mail', singleActiveConsumer: true }, orderBy: () => 'north' };
      await server.subscribe({ ...keyed, deadLetter: { retry: ['1h'] } }, () => Promise.reject(new Error('down')));
      for (const payload of [1, 2]) await client.publish('mail', payload);
      await client.publish('payments', {}, { delay: '1h' });
      await server.pause('payments');

      await world.until(async () =>
        expect((await call('overview')).result.figures).toMatchObject({
          problems: [{ text: '"payments" has no consumer.' }, { text: '"payments.dlq" holds 3 dead letters.' }],
          queues: [
            {
              name: 'mail',
              notes: [{ label: 'Keys waiting', detail: expect.stringContaining('"north" (2'), isLocal: true }],
            },
            { name: 'payments', deadLetters: 3, notes: [{ label: 'Paused', isLocal: true }] },
          ],
          namespaces: [{ waiting: 1 }],
        }),
      );
      world.goAway();
      await world.until(async () => expect((await call('overview')).result).toEqual({ outage: expect.any(String) }));
      world.comeBack();
      await world.until(async () => expect((await call('overview')).result.figures).toBeDefined());
    });

    test('reports an open breaker, and browses the parking queue', async () => {
      shareNoCounts();
      const { call, client, server } = await startDashboard(world, { options: { queues: ['warren.parked'] } });
      await server.subscribe({ queue: 'mail', breaker: { failures: 1, coolDown: '1h' } }, () =>
        Promise.reject(new Error('down')),
      );
      await client.publish('mail', 1);
      await world.send('warren.parked', 'stray');

      await world.until(async () =>
        expect((await call('overview')).result.figures.problems).toMatchObject([
          { text: expect.stringContaining('"mail": Its breaker is open'), isLocal: true },
          { kind: 'dead-letters', queue: 'warren.parked' },
        ]),
      );
      expect((await call('letters', { queue: 'warren.parked' })).result.letters).toMatchObject([{ preview: 'stray' }]);
    });

    test('asks about a missing queue once, however many pages poll', async () => {
      shareNoCounts();
      const { call } = await startDashboard(world, { options: { queues: ['gone'] } });
      await world.raw((channel) => channel.deleteQueue('gone'));
      const asked = jest.spyOn(MemoryChannel.prototype, 'checkQueue');
      world.onClose(() => asked.mockRestore());

      for (let round = 0; round < 3; round++) await Promise.all([call('overview'), call('overview')]);

      const times = (queue: string) => asked.mock.calls.filter(([name]) => name === queue).length;
      expect([times('gone'), times('warren.v2.delay.3000ms')]).toEqual([1, 1]);
      expect(times('payments')).toBeGreaterThanOrEqual(3);
      expect((await call('overview')).result.figures.problems).toMatchObject([{ text: '"gone" does not exist.' }]);
    });

    test('acts on the letters of a group that were listed, and on no queue but a dead-letter queue', async () => {
      const { call, fail } = await startDashboard(world);
      await fail(FAILURES);
      const [{ id: group, count }] = (await call('letters')).result.groups;
      const action = everything((await call('letters', { group })).result, 'discard', { group });
      await fail([{ error: 'Order 333 timed out' }]);

      expect((await call('action', { ago: 0 }, action)).result).toMatchObject({ done: count, asked: 2 });
      expect((await call('action', {}, action)).status).toBe(409);
      expect((await world.take('payments.dlq', 2)).map(({ json }) => json.error)).toEqual([
        'The card is blocked',
        'Order 333 timed out',
      ]);
      await world.declareQueue('foreign');
      expect((await call('letters', { queue: 'foreign' })).status).toBe(404);
      for (const selection of [{}, { ids: 'all' }, { filters: { typo: 'x' }, matches: action.selection.matches }])
        expect((await call('action', {}, { verb: 'discard', selection })).status).toBe(400);
    });

    test('neither shows nor searches what redact hides, and replays the original', async () => {
      const redact = (letter) => ({ ...letter, payload: { ...letter.payload, card: 'hidden' }, headers: {} });
      const { call, fail, payments } = await startDashboard(world, { dashboard: { redact } });
      const payload = { error: 'declined', card: '4111-secret' };
      await fail([payload], { headers: { token: 'secret' } });
      const { result: list } = await call('letters');
      const selection = { ids: [list.letters[0].id] };
      const { result: detail } = await call('letter', { id: selection.ids[0], whole: 1 });

      expect(detail.letter).toMatchObject({ isRedacted: true, isEditable: false });
      expect(JSON.stringify([list, detail])).not.toContain('secret');
      for (const field of ['text', 'body', 'header'])
        expect((await call('letters', { [field]: 'secret' })).result.matches.total).toBe(0);
      expect((await call('action', {}, { verb: 'replay', selection, body: '{}' })).error).toContain('cannot be edited');
      payments.isMended = true;
      await call('action', {}, { verb: 'replay', selection });
      await world.until(() => expect(payments.handled).toMatchObject([{ payload }]));
    });

    test('does not show in the stack an error message that redact has changed', async () => {
      const redact = (letter) => {
        const error = { ...letter.deadLetter.error, message: 'card hidden' };
        return { ...letter, payload: {}, deadLetter: { ...letter.deadLetter, error } };
      };
      const { call, fail } = await startDashboard(world, { dashboard: { redact } });
      await fail([{ error: `card 4111-secret ${'.'.repeat(1100)} secret` }]);
      const { result } = await call('letter', { id: (await call('letters')).result.letters[0].id });

      expect(result.letter.deadLetter.error.stack).toMatch(/at Payments\.charge/);
      expect(JSON.stringify(result)).not.toContain('secret');
    });

    test('keeps its count of dead letters while another process holds them', async () => {
      const replaced = jest.replaceProperty(DASHBOARD as { countsTtl: number }, 'countsTtl', 0);
      world.onClose(() => replaced.restore());
      const { call, fail } = await startDashboard(world);
      const other = (await world.start()).client.deadLetters('payments');
      const count = async () => (await call('overview')).result.figures.letterSources[0].count;
      await fail([{ error: 'declined' }]);

      const counts = [await count()];
      await other.purge({ filter: async () => counts.push(await count()) > 0 });
      expect([...counts, await count()]).toEqual([1, 1, 0]);
    });

    test('on two instances, opens any link, and shows no letter that the person has removed', async () => {
      const [one, other] = [await startDashboard(world), await startDashboard(world, { platform: 'Fastify' })];
      await one.fail(FAILURES);
      await other.call('letters');
      await one.fail([{ error: 'newer' }]);
      const { letters } = (await one.call('letters')).result;
      const { id } = letters[3];
      expect((await other.call('letter', { id })).result.letter.error).toBe('Error: newer');

      const { mark } = (await one.call('action', {}, { verb: 'discard', selection: { ids: [id] } })).result;
      const change = { ago: 0, marks: mark };
      expect((await other.call('letter', { id, ...change })).result.letter).toBeUndefined();
      const [own, foreign] = await Promise.all(
        [one, other].map(({ call }) => call('letters', { text: 'e', ...change })),
      );
      expect([own.result.matches.total, foreign.result.matches]).toEqual([3, own.result.matches]);
      // The instance that did it has not scanned again.
      expect(own.result.scan.mark).toBe(mark);
    });
  },
  { only: ({ node }) => !node },
);

describeOnBrokers(
  'the dashboard with the management API',
  (world) =>
    test("lists and browses another application's dead letters", async () => {
      await world.start({ options: { queues: ['foreign'] } });
      await world.send('foreign.dlq', '1');
      await world.expectDepth('foreign.dlq', 1);
      const management = `http://127.0.0.1:${world.node.managementPort}`;
      const { call } = await startDashboard(world, { dashboard: { management } });

      await world.until(async () => {
        const { scope, letterSources } = (await call('overview')).result.figures;
        expect([scope, letterSources]).toEqual([
          'virtual host',
          expect.arrayContaining([expect.objectContaining({ name: 'foreign', count: 1 })]),
        ]);
      });
      expect((await call('letters', { queue: 'foreign' })).result.letters).toMatchObject([{ preview: '1' }]);
    }),
  { only: ({ node }) => Boolean(node) && newest(node.version) },
);
