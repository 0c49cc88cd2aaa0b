import { describe, expect, jest, test } from '@jest/globals';
import { DeadLetterer } from '../../lib/forwarding/dead-letterer.js';
import { forward } from '../../lib/forwarding/forward.js';
import { queueAddress, Republisher } from '../../lib/forwarding/republisher.js';
import { GeneratedNames } from '../../lib/message/stored-format.js';
import { readDeath } from '../../lib/receiving/death-record.js';
import { fail, range } from '../support/handlers.js';
import { nextTurn } from '../support/manual-clock.js';
import { RecordingLogger } from '../support/recording-logger.js';
import { deferred, sleep } from '../support/waiting.js';

const refused = new Error('refused');

function newServices() {
  const services: any = {
    logger: new RecordingLogger(),
    connector: { status: 'connected', clock: { now: () => 1000 }, events: { on() {} }, track() {}, broker: {} },
    topology: { names: new GeneratedNames('ns'), ensure: jest.fn(async () => {}) },
    publisher: { send: jest.fn(async () => {}) },
  };
  return Object.assign(services, { republisher: new Republisher(services) });
}

describe('forward', () => {
  const transfer = (overrides) => ({
    isWanted: () => true,
    send: async () => fail(refused),
    acknowledge: jest.fn(),
    recover: jest.fn(async () => true),
    ...overrides,
  });

  test('tries until the copy is confirmed, and removes the original only then', async () => {
    const confirm = deferred();
    let tries = 0;
    const moving = transfer({ send: async () => (++tries < 3 ? fail(refused) : confirm.promise) });
    const result = forward(moving);
    await nextTurn();
    expect(moving.recover.mock.calls).toEqual([0, 1].map((failures) => [refused, failures]));
    expect(moving.acknowledge).not.toHaveBeenCalled();

    confirm.resolve();

    expect(await result).toBe(true);
    expect(moving.acknowledge).toHaveBeenCalledTimes(1);
  });

  test('keeps the original when the caller gives up', async () => {
    const moving = transfer({ recover: async () => false });
    expect(await forward(moving)).toBe(false);
    expect(moving.acknowledge).not.toHaveBeenCalled();
  });

  test('does not recover a message that has gone back to the broker', async () => {
    let isOpen = true;
    const moving = transfer({ isWanted: () => isOpen, send: async () => ((isOpen = false), fail(refused)) });
    expect(await forward(moving)).toBe(false);
    expect([moving.recover.mock.calls, moving.acknowledge.mock.calls]).toEqual([[], []]);
  });
});

describe('Republisher.finish', () => {
  const received = () => ({ queue: 'q', delivery: { tag: 1 }, channel: { isOpen: true }, sendAck: jest.fn() });

  test('gives up on a copy that has no confirm', async () => {
    const { republisher } = newServices();
    const message = received();
    void republisher.move(message, () => deferred().promise);
    await republisher.finish(1, 'q');
    expect(message.sendAck).not.toHaveBeenCalled();
  });

  test('waits past its timeout for a confirmed copy in a young queue', async () => {
    const { republisher } = newServices();
    const message = received();
    void republisher.move(message, (terms) => (terms.onUnsaved(), sleep(50)));
    await republisher.finish(1, 'q');
    expect(message.sendAck).toHaveBeenCalledTimes(1);
  });
});

describe('DeadLetterer', () => {
  const terms = { mandatory: true };
  const message = (messageId = 'a') => ({
    exchange: 'e',
    routingKey: 'k',
    content: Buffer.from('1'),
    properties: { messageId, headers: { BCC: ['blind'] } },
  });
  const death = { reason: 'maxlen', queue: 'q', exchange: 'e', routingKey: 'k', attempts: 2, error: refused } as const;
  const first = (send, fallsBack = true) => ({ address: queueAddress('q.dlq'), send, fallsBackAfter: () => fallsBack });

  test('uses the parking queue only when the first choice has failed, and its caller allows it', async () => {
    const services = newServices();
    const send = (choice) => new DeadLetterer(services).send(message(), terms, choice);
    const refuse = async () => fail(refused);

    expect(await send(first(async () => {}))).toEqual(queueAddress('q.dlq'));
    await expect(send(first(refuse, false))).rejects.toBe(refused);
    expect(services.publisher.send).not.toHaveBeenCalled();

    expect(await send(first(refuse))).toEqual(queueAddress('ns.parked'));
    expect(services.publisher.send.mock.calls).toMatchObject([[queueAddress('ns.parked'), terms]]);
  });

  test('records and logs each of many undelivered messages, and declares the parking queue once', async () => {
    const services = newServices();
    const deadLetterer = new DeadLetterer(services);

    await Promise.all(range(60).map((n) => deadLetterer.parkUndelivered('outbox', message(`id-${n}`), death, terms)));

    const { headers } = services.publisher.send.mock.calls[0][0].properties;
    expect(readDeath(headers)).toMatchObject({ ...death, time: new Date(1000), error: { message: 'refused' } });
    expect([headers.BCC, headers['warren-bcc']]).toEqual([undefined, ['blind']]);
    expect(services.topology.ensure).toHaveBeenCalledTimes(1);
    expect(services.logger.problems).toEqual(
      range(60).map((n) => expect.stringMatching(new RegExp(`"id-${n}".* in "ns.parked" as maxlen\\. refused`))),
    );
  });
});
