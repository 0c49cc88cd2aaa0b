import { EventEmitter } from 'node:events';
import { expect, test } from '@jest/globals';
import type { Connector } from '../../lib/connection/connector.js';
import { LastHops } from '../../lib/delay/last-hops.js';
import type { WireMessage } from '../../lib/message/message.js';
import type { Publisher, SendTerms } from '../../lib/publishing/publisher.js';
import { DELAYS } from '../../lib/util/tuning/delays.js';
import { range } from '../support/handlers.js';

const WINDOW = DELAYS.maxUnconfirmedAtQueue + DELAYS.maxSentPastUnconfirmed;
const SILENT = expect.stringContaining('no answer');

const turn = () => new Promise((resolve) => setImmediate(resolve));

/** A publisher that confirms only when told to. */
function setUp() {
  const clock = { time: 0, now: () => clock.time };
  const events = new EventEmitter();
  const sent: { key: string; terms: SendTerms; confirm(): void }[] = [];
  const publisher = {
    replacements: 0,
    send: ({ routingKey: key }: WireMessage, terms: SendTerms) =>
      new Promise<void>((confirm) => sent.push({ key, terms, confirm })),
    replaceChannel: () => publisher.replacements++,
    dropUnwanted: () => undefined,
  };
  const hops = new LastHops({ clock, events } as unknown as Connector, publisher as unknown as Publisher);
  const send = (routingKey: string, count = 1) =>
    range(count).map(() => {
      const result = { outcome: 'pending' };
      hops.send({ exchange: '', routingKey, content: Buffer.alloc(0), properties: {} }, { mandatory: true }).then(
        () => (result.outcome = 'arrived'),
        (error: Error) => (result.outcome = error.message),
      );
      return result;
    });
  const tick = (count: number = DELAYS.confirmTimeoutTicks) => range(count).forEach(() => hops.tick());
  return { clock, events, sent, publisher, send, tick };
}

async function outcomes(results: { outcome: string }[]) {
  await turn();
  return [...new Set(results.map(({ outcome }) => outcome))];
}

test('last hops stop at the window, and go on with each confirm', async () => {
  const { sent, send, publisher } = setUp();
  const results = send('q', 1000);
  expect(sent).toHaveLength(WINDOW);

  sent[0]!.confirm();
  await turn();
  expect(sent).toHaveLength(WINDOW + 1);

  for (let index = 1; index < results.length; index++) {
    sent[index]!.confirm();
    await turn();
  }
  expect(await outcomes(results)).toEqual(['arrived']);
  expect(publisher.replacements).toBe(0);
});

test('a few that get no answer hold up no others', async () => {
  const { sent, send } = setUp();
  send('silent', DELAYS.maxUnconfirmedAtQueue - 1);
  const results = send('q', 1000);
  for (let index = DELAYS.maxUnconfirmedAtQueue - 1; index < sent.length; index++) {
    sent[index]!.confirm();
    await turn();
  }
  expect(await outcomes(results)).toEqual(['arrived']);
});

test('a hop is given up by ticks, not by time, and is then not sent again', async () => {
  const { clock, sent, send, tick, publisher } = setUp();
  const results = send('silent');
  clock.time += 3_600_000;
  tick(DELAYS.confirmTimeoutTicks - 1);
  expect(await outcomes(results)).toEqual(['pending']);
  expect(sent[0]!.terms.isWanted!()).toBe(true);

  tick(1);
  expect(await outcomes(results)).toEqual([SILENT]);
  expect(sent[0]!.terms.isWanted!()).toBe(false);
  expect(publisher.replacements).toBe(0);
});

test('a channel that a silent queue has filled is replaced, and only other destinations use the next', async () => {
  const { sent, send, tick, publisher } = setUp();
  const silent = send('silent', 1000);
  const healthy = send('q');
  tick(DELAYS.confirmTimeoutTicks - 1);
  expect(publisher.replacements).toBe(0);

  tick(1);
  expect(publisher.replacements).toBe(1);
  expect(sent.slice(WINDOW).map(({ key }) => key)).toEqual(['q']);
  sent[WINDOW]!.confirm();
  expect(await outcomes(silent)).toEqual([SILENT]);
  expect(await outcomes(healthy)).toEqual(['arrived']);
});

test('after the backoff one message tries a silent destination, and its confirm lets the rest through', async () => {
  const { clock, sent, send, tick } = setUp();
  send('q');
  tick();
  clock.time += DELAYS.destinationBackoff - 1;
  expect(await outcomes(send('q'))).toEqual([SILENT]);

  clock.time++;
  const probe = send('q');
  expect(await outcomes(send('q', 10))).toEqual([SILENT]);
  expect(sent).toHaveLength(2);

  sent[1]!.confirm();
  expect(await outcomes(probe)).toEqual(['arrived']);
  send('q', 10);
  expect(sent).toHaveLength(12);
});

test.each(['a late confirm', 'a lost connection'])('%s lifts the backoff', async (cause) => {
  const { events, sent, send, tick } = setUp();
  const first = send('q');
  tick();
  if (cause === 'a late confirm') sent[0]!.confirm();
  else events.emit('disconnect');
  expect(await outcomes(first)).toEqual([SILENT]);

  send('q', 10);
  expect(sent).toHaveLength(11);
});

test('a silence of long ago puts off no message', () => {
  const { clock, sent, send, tick } = setUp();
  send('q');
  tick();
  clock.time += 3_600_000;

  send('q', 10);
  expect(sent).toHaveLength(11);
});
