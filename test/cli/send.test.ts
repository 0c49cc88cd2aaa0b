import { readFileSync } from 'node:fs';
import { expect, test } from '@jest/globals';
import { Controller } from '@nestjs/common';
import { Payload, RpcException } from '@nestjs/microservices';
import { RpcHandler } from 'nestjs-warren';
import { of } from 'rxjs';
import { newest } from '../support/rabbit/suites.js';
import { describeOnBrokers } from '../support/world.js';
import { HOSTILE, UNSAFE, warren } from './warren.js';

@Controller()
class Service {
  @RpcHandler('echo')
  echo(@Payload() payload) {
    return { got: payload };
  }

  @RpcHandler('count')
  count() {
    return of({ n: 1 }, { n: 2 });
  }

  @RpcHandler('refuse')
  refuse() {
    throw new RpcException({ message: HOSTILE, left: 0 });
  }
}

describeOnBrokers(
  'warren publish and warren call',
  (world) => {
    const command = (argv: string[], input?: string | Buffer) => warren(argv, { url: world.vhost.url, input });

    test('the body comes from an argument, a file or standard input, byte for byte', async () => {
      await world.declareQueue('inbox');
      const long = '{ "id": 12345678901234567890 }';
      const bytes = Buffer.from([0, 0xff, 0xfe]);

      await command(['publish', 'inbox', long]);
      await command(['publish', 'inbox', '--file', 'nest-cli.json']);
      await command(['publish', 'inbox'], '[1]');
      await command(['publish', 'inbox', '-', '--content-type', 'image/png'], bytes);
      await command(['publish', 'inbox', '']);

      const sent = await world.take('inbox', 5);
      const expected = [long, readFileSync('nest-cli.json'), '[1]', bytes, ''];
      expect(sent.map(({ content }) => content.toString('hex'))).toEqual(
        expected.map((body) => Buffer.from(body).toString('hex')),
      );
      expect(sent[0]!.properties).toMatchObject({ contentType: 'application/json', deliveryMode: 2 });
      expect(sent[3]!.properties.contentType).toBe('image/png');
    });

    test('publish passes its options on, and prints the id that it sent', async () => {
      await world.declareExchange('jobs', 'topic');
      await world.declareQueue('inbox', {}, { exchange: 'jobs' });
      const { stdout } = await command('publish a.b 1 -e jobs -H x=1=2 -H y= --priority 3 --ttl 1m --json'.split(' '));

      const [message] = await world.take('inbox');
      expect(message).toMatchObject({
        routingKey: 'a.b',
        properties: {
          messageId: JSON.parse(stdout).messageId,
          headers: { x: '1=2', y: '' },
          priority: 3,
          expiration: '60000',
        },
      });
    });

    test('a delayed message outlives the command, which says that nobody relays, and arrives through any application', async () => {
      await world.declareQueue('inbox');

      expect(await command('publish inbox 1 --delay 200ms --no-declare'.split(' '))).toMatchObject({ code: 4 });
      expect(await command('publish inbox 2 --delay 200ms'.split(' '))).toMatchObject({
        code: 0,
        stderr: expect.stringContaining('warren relay'),
      });
      await world.start({ transport: false });
      expect((await world.take('inbox'))[0]!.json).toBe(2);
    });

    test('call prints the reply, or each reply of a stream', async () => {
      await world.start({ controllers: [Service] });

      expect((await command(['call', 'echo', '7'])).stdout).toBe('{\n  "got": 7\n}\n');
      expect((await command(['call', 'count', '--stream'])).stdout).toBe('{"n":1}\n{"n":2}\n');
      for (const flags of [[], ['--json']]) {
        const { stdout } = await command(['call', 'echo', ...flags], JSON.stringify(HOSTILE));
        expect(stdout).not.toMatch(UNSAFE);
        expect(JSON.parse(stdout)).toEqual({ got: HOSTILE });
      }
    });

    test.each(['publish', 'call', 'call --stream'])('%s says what is missing in its own terms', async (verb) => {
      const problemOf = async (line: string) => (await command(`${verb} ${line}`.split(' '))).stderr;

      expect(await problemOf('k 1')).toBe(
        'warren: There is no queue "k". If that is a routing key, give --exchange.\n',
      );
      expect(await problemOf('k 1 -e typo')).toBe('warren: There is no exchange "typo".\n');
      expect(await problemOf('k 1 -e amq.topic')).toBe(
        'warren: No queue is bound to exchange "amq.topic" for key "k".\n',
      );
    });

    test('a delayed publish names a missing exchange in the same way', async () => {
      const { stderr } = await command('publish k 1 -e typo --delay 1s'.split(' '));

      expect(stderr).toBe('warren: There is no exchange "typo".\n');
    });

    test('each way to fail has its exit code', async () => {
      await world.start({ controllers: [Service] });
      await world.declareQueue('unserved');
      const codeOf = async (line: string) => (await command(line.split(' '))).code;

      expect(await codeOf('publish echo 1 --ttl never')).toBe(2);
      expect(await codeOf('publish nowhere 1')).toBe(4);
      expect(await codeOf('publish key 1 -e nowhere')).toBe(4);
      expect(await codeOf('call nowhere')).toBe(4);
      expect(await codeOf('call unserved --timeout 100ms')).toBe(5);
      const refused = await command(['call', 'refuse']);
      expect(refused).toMatchObject({ code: 6, stdout: '', stderr: expect.stringContaining('"left":0') });
      expect(refused.stderr).not.toMatch(UNSAFE);
      expect(refused.stderr).not.toMatch(/^forged/m);
    });
  },
  { only: ({ node }) => node && newest(node.version) },
);
