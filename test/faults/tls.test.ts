import { beforeAll, describe, expect, test } from '@jest/globals';
import { Controller } from '@nestjs/common';
import { Payload } from '@nestjs/microservices';
import { ConnectionError, RpcHandler } from 'nestjs-warren';
import { createCertificates } from '../support/rabbit/certificates.js';
import { describeOnVersions, newest } from '../support/rabbit/suites.js';
import { failureOf } from '../support/waiting.js';
import type { World } from '../support/world.js';
import { everythingIn, privateWorld } from './support.js';

@Controller()
class Echo {
  @RpcHandler('echo')
  echo(@Payload() payload) {
    return payload;
  }
}

describeOnVersions(
  'a private CA',
  (version) => {
    let ours, strangers;
    beforeAll(async () => {
      [ours, strangers] = await Promise.all([createCertificates(), createCertificates()]);
    });

    const optionsFor = (world: World, tls) => ({ url: `${world.node.tlsUrl}/${world.vhost.name}`, tls });

    async function expectCallAcrossApplications(world: World, tls) {
      await world.start({ controllers: [Echo], options: optionsFor(world, tls) });
      const { client } = await world.start({ transport: false, options: optionsFor(world, tls) });
      expect(await client.request('echo', 'private')).toBe('private');
      expect(world.logger.problems).toEqual([]);
    }

    /** Under the default start-up wait, so a refusal that is merely retried runs out the test's time. */
    async function refusalOf(world: World, tls) {
      const error = await failureOf(world.start({ options: optionsFor(world, tls) }));
      expect(error).toBeInstanceOf(ConnectionError);
      expect(error.message).not.toContain('gave up');
      return error;
    }

    describe('with TLS', () => {
      const world = privateWorld(() => ({ version, tls: { certificates: ours } }));

      test('serves and calls', () => expectCallAcrossApplications(world, { ca: ours.ca }));

      test.each([
        ['no CA', () => undefined],
        ['another CA', () => ({ ca: strangers.ca })],
      ])('fails at once with the TLS error when it is given %s', async (_, tls) => {
        const error = await refusalOf(world, tls());
        expect(error.message).toMatch(/self-signed certificate|unable to verify|certificate signature failure/);
      });

      test('fails at once when the certificate names another host', async () => {
        const error = await refusalOf(world, { ca: ours.ca, servername: 'other.invalid' });
        expect(error.message).toMatch(/other\.invalid.*altnames/);
        expect(error.cause.code).toBe('ERR_TLS_CERT_ALTNAME_INVALID');
      });
    });

    describe('with mutual TLS', () => {
      const world = privateWorld(() => ({ version, tls: { certificates: ours, requireClientCertificate: true } }));

      test('serves and calls', () => expectCallAcrossApplications(world, { ca: ours.ca, ...ours.client }));

      test('says that a client certificate is required', async () => {
        expect((await refusalOf(world, { ca: ours.ca })).message).toMatch(/certificate required/);
      });

      test("shows the broker's alert for a stranger's certificate, and never the private key", async () => {
        const error = await refusalOf(world, { ca: ours.ca, ...strangers.client });
        expect(error.message).toMatch(/alert (unknown ca|bad certificate|handshake failure)/);
        expect(everythingIn(error) + world.logger.text).not.toContain(strangers.client.key.split('\n')[1]);
      });

      test('says that a key does not belong to its certificate', async () => {
        const error = await refusalOf(world, { ca: ours.ca, cert: ours.client.cert, key: strangers.client.key });
        expect(error.message).toMatch(/key values mismatch/);
      });
    });
  },
  { only: newest },
);
