import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { Controller } from '@nestjs/common';
import { Payload } from '@nestjs/microservices';
import { DeadLetter, QueueConsumer } from 'nestjs-warren';
import { groupLines } from '../../lib/cli/letters.js';
import { newest } from '../support/rabbit/suites.js';
import { describeOnBrokers } from '../support/world.js';
import { HOSTILE, UNSAFE, warren } from './warren.js';

test('list says how many groups it leaves out', () => {
  const lines = groupLines(Array.from({ length: 1500 }, (_, id) => ({ id: `${id}`, error: 'Error', count: 1 })));

  expect(lines).toHaveLength(1002);
  expect(lines.at(-1)).toMatch(/^500 smaller groups not shown/);
});

describeOnBrokers(
  'warren dlq',
  (world) => {
    const dlq = (line: string, setting = {}) =>
      warren(['dlq', ...line.split(' ')], { url: world.vhost.url, ...setting });
    const json = async (line: string) => JSON.parse((await dlq(`${line} --json`)).stdout);
    const idsLeft = async () => (await json('show work')).messages.map(({ payload }) => payload.id);

    /** A consumer that fails with each of these errors, and succeeds from then on. */
    async function failWith(errors: string[], holder = 'work.dlq') {
      const handled: number[] = [];
      let isMended = false;
      @Controller()
      class Worker {
        @QueueConsumer({ queue: 'work', exchange: 'jobs', routingKey: '#', concurrency: 1 })
        @DeadLetter({ queue: holder })
        work(@Payload() { id, error }) {
          if (!isMended) throw new Error(error);
          handled.push(id);
        }
      }
      const { client } = await world.start({ controllers: [Worker] });
      await Promise.all(
        errors.map((error, id) =>
          client.publish(`job.${id}`, { id, error }, { exchange: 'jobs', messageId: `m${id}` }),
        ),
      );
      await world.expectDepth(holder, errors.length);
      isMended = true;
      return handled;
    }

    test('list groups by error, and show prints the letters; both leave them in order', async () => {
      await failWith(['declined', 'timeout', 'timeout']);

      expect((await dlq('list work')).stdout).toMatch(
        /^3 dead letters in "work.dlq".\nCOUNT .*\n2 .*Z {2}\w{20} {2}Error: timeout\n1 .*Z {2}\w{20} {2}Error: declined\n$/,
      );
      expect(await json('list work.dlq --error time')).toMatchObject({
        queue: 'work.dlq',
        count: 2,
        groups: [{ error: 'Error: timeout', count: 2 }],
      });
      expect((await dlq('show work --limit 1')).stdout).toMatch(
        /^id +m0\nletter +\w{20}\nsent to +exchange "jobs" with key "job.0"\n[^]*body +{"id":0,"error":"declined"}\n\n1 dead letter shown/,
      );
      expect(await idsLeft()).toEqual([0, 1, 2]);
    });

    test('replay takes one group, or one letter with another body', async () => {
      const handled = await failWith(['GET https://a.test/1 failed', 'declined', 'GET https://b.test/x failed']);
      const folder = await mkdtemp(join(tmpdir(), 'warren-'));
      world.onClose(() => rm(folder, { recursive: true }));
      const [mended, broken] = [join(folder, 'mended.json'), join(folder, 'broken.json')];
      await Promise.all([writeFile(mended, '{"id":7}'), writeFile(broken, '{')]);

      expect((await dlq(`replay work --body-file ${mended}`)).stderr).toContain('this one has 3');
      expect((await dlq(`replay work --id m1 --body-file ${broken}`)).stderr).toContain('not valid JSON');
      const { groups } = await json('list work');
      expect(groups).toMatchObject([{ error: 'Error: GET * failed', count: 2 }, { count: 1 }]);
      expect(await json(`replay work --group ${groups[0].id}`)).toMatchObject({ replayed: 2 });
      expect(await json(`replay work --body-file ${mended}`)).toMatchObject({ replayed: 1 });
      await world.until(() => expect(handled).toEqual([0, 2, 7]));
    });

    test('publish sends a partition key', async () => {
      await world.declareQueue('keyed');
      await warren(['publish', 'keyed', '1', '--partition-key', 'a'], { url: world.vhost.url });
      expect((await world.take('keyed'))[0].properties.headers).toMatchObject({ 'warren-partition-key': 'a' });
    });

    test('each filter narrows the choice', async () => {
      await failWith(['a', 'b', 'b']);
      const filters = [
        '--id m1',
        '--key job.2',
        '--body "id":0',
        '--newer-than 1h',
        '--older-than 1h',
        '--error b --id m0',
      ];
      const counts: number[] = [];
      for (const filter of filters) counts.push((await json(`list work ${filter}`)).count);

      expect(counts).toEqual([1, 1, 1, 3, 0, 0]);
    });

    test("--header chooses one tenant's letters, whatever the type of its value", async () => {
      await world.declareQueue('work');
      await world.declareQueue('work.dlq');
      const headers = [
        { tenant: 'a=b', region: 1 },
        { tenant: 'a=b', region: 2 },
        { tenant: Buffer.from('a=b') },
        { tenant: 'a=bc' },
        {},
      ];
      for (const [id, each] of headers.entries())
        await world.send('work.dlq', `{"id":${id}}`, { contentType: 'application/json', headers: each });

      expect(await json('list work --header tenant=a=b')).toMatchObject({ count: 3 });
      expect(await json('list work --header tenant=undefined')).toMatchObject({ count: 0 });
      expect(await json('replay work -H tenant=a=b -H region=2')).toMatchObject({ replayed: 1 });
      expect(await world.take('work')).toMatchObject([{ json: { id: 1 } }]);
      expect(await idsLeft()).toEqual([0, 2, 3, 4]);
    });

    test('replay sends back only the chosen letters, and none in a dry run', async () => {
      const handled = await failWith(['declined', 'timeout', 'timeout', 'timeout']);

      expect((await dlq('replay work --error timeout --dry-run')).stdout).toBe(
        'Would replay 3 dead letters from "work.dlq".\n',
      );
      expect(await json('replay work --error timeout --limit 2')).toEqual({
        queue: 'work.dlq',
        replayed: 2,
        dryRun: false,
      });
      await world.until(() => expect(handled).toEqual([1, 2]));
      expect(await idsLeft()).toEqual([0, 3]);
    });

    test('purge deletes nothing without a yes', async () => {
      await failWith(['a', 'b']);

      expect(await json('purge work --dry-run')).toMatchObject({ purged: 2, dryRun: true });
      for (const answer of ['n\n', '\n', undefined])
        expect(await dlq('purge work', { answer: () => answer })).toMatchObject({ code: 1, stdout: '' });
      expect(await json('purge work --yes --error b')).toMatchObject({ purged: 1 });
      expect(await idsLeft()).toEqual([0]);
      expect(await json('purge work -y')).toMatchObject({ purged: 1 });
      await world.expectDepth('work.dlq', 0);
    });

    test('a letter that arrives while the question stands is not purged', async () => {
      await failWith(['a', 'b']);
      const answer = () => world.send('work.dlq', '{"id":"late"}').then(() => 'y\n');

      expect(await dlq('purge work', { answer })).toEqual({
        code: 0,
        stdout: 'Purged 2 dead letters from "work.dlq".\n',
        stderr: 'Delete 2 dead letters from "work.dlq" for good? [y/N] ',
      });
      expect(await idsLeft()).toEqual(['late']);
    });

    test('--in reads a shared queue, and touches only the letters of the source', async () => {
      await failWith(['a'], 'failures');
      await world.send('failures', '{}');

      expect(await json('purge work --in failures --yes')).toMatchObject({ queue: 'failures', purged: 1 });
      await world.expectDepth('failures', 1);
    });

    test('long work draws a bar on a terminal, and nothing on a pipe', async () => {
      await failWith(Array(500).fill('down'));

      expect((await dlq('list work')).stderr).toBe('');
      expect((await dlq('replay work', { answer: () => '' })).stderr).toMatch(/\[-+\] \d+\/500.*\[#+\] 500\/500/s);
    });

    test("a message's text cannot steer the terminal, and JSON keeps it exactly", async () => {
      await failWith([HOSTILE]);
      await world.send('work.dlq', HOSTILE, {
        contentType: 'text/plain',
        messageId: HOSTILE,
        headers: { [HOSTILE]: HOSTILE },
      });
      await world.send('work.dlq', Buffer.from([0xff, 0x1b]));

      for (const line of ['list work', 'show work', 'list work --json', 'show work --json']) {
        const { stdout } = await dlq(line);
        expect(stdout).toContain('\\u001b[2J');
        expect(stdout).not.toMatch(UNSAFE);
        expect(stdout).not.toMatch(/^forged/m);
      }
      expect((await json('show work')).messages).toMatchObject([
        { deadLetter: { error: { message: HOSTILE } } },
        { payload: HOSTILE },
        { base64: '/xs=' },
      ]);
    });

    test.each(['list', 'show', 'replay', 'purge --yes'])('%s names a missing queue, and makes none', async (verb) => {
      expect(await dlq(`${verb} nothing`)).toEqual({
        code: 4,
        stdout: '',
        stderr: 'warren: There is no queue "nothing", and no "nothing.dlq".\n',
      });
      expect(await world.exists('nothing.dlq')).toBe(false);
    });

    test('a queue whose letters are elsewhere is told from one that is missing', async () => {
      for (const queue of ['plain', 'own.parked']) await world.declareQueue(queue);
      const problemOf = async (line: string) => (await dlq(line)).stderr;

      expect(await problemOf('list plain')).toMatch(/^warren: "plain" has no dead-letter queue "plain.dlq".*--in/);
      expect(await problemOf('list plain --in typo')).toBe('warren: There is no queue "typo".\n');
      expect(await problemOf('list own.parked')).toContain('give --namespace own.');
      expect(await problemOf('list none.parked --namespace none')).toBe('warren: There is no queue "none.parked".\n');
    });
  },
  { only: ({ node }) => node && newest(node.version) },
);
