import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import type { WireMessage } from '../../lib/message/message.js';
import { Header } from '../../lib/message/stored-format.js';
import { Unconfirmed } from '../../lib/publishing/unconfirmed.js';
import { range } from '../support/handlers.js';

const messageOf = ({ exchange = 'x', routingKey = 'k', body = '', messageId, leftOver }: any): WireMessage => ({
  exchange,
  routingKey,
  content: Buffer.from(body),
  properties: { messageId, headers: leftOver ? { [Header.publishNumber]: leftOver } : undefined },
});

const throughUtf8 = (text) => text && Buffer.from(text).toString();

const asReturned = ({ exchange, routingKey, content, properties }: WireMessage): WireMessage => ({
  exchange,
  routingKey: throughUtf8(routingKey),
  content,
  properties: { ...properties, messageId: throughUtf8(properties.messageId) },
});

const step = fc.record({
  exchange: fc.constantFrom('x', 'y'),
  routingKey: fc.constantFrom('k', '\ud800', '\ufffd', ...'abcdefgh'),
  body: fc.constantFrom('', 'a'),
  messageId: fc.constantFrom(undefined, '', 'id', '\udc00', '\ufffd'),
  leftOver: fc.constantFrom(0, 0, 0, 1, 2),
  mandatory: fc.boolean(),
  // The fate has nothing to do with the message, as when a binding comes and goes.
  isRouted: fc.boolean(),
  confirms: fc.option(fc.nat(), { freq: 2 }),
});

test('a return finds its own publish, whatever the fates of its twins and the order of the confirms', () => {
  const property = fc.property(fc.array(step, { maxLength: 150, size: 'max' }), (steps) => {
    const unconfirmed = new Unconfirmed<{ message: WireMessage }>();
    const inFlight: { sequence: number; publish: object; returned?: WireMessage }[] = [];
    const confirm = (index: number) => {
      const [{ sequence, publish, returned }] = inFlight.splice(index, 1);
      if (returned) expect(unconfirmed.ownerOf(returned)).toBe(publish);
      expect(unconfirmed.take(sequence)).toBe(publish);
    };
    steps.forEach(({ mandatory, isRouted, confirms, ...fields }, index) => {
      const publish = { message: messageOf(fields) };
      unconfirmed.send(publish, mandatory, {
        publish: (sent) =>
          inFlight.push({
            sequence: index + 1,
            publish,
            returned: mandatory && !isRouted ? asReturned(sent) : undefined,
          }),
      });
      if (confirms !== null) confirm(confirms % inFlight.length);
    });
    while (inFlight.length > 0) confirm(0);
  });
  fc.assert(property, { seed: 22, numRuns: 200 });
});

test('only a message that could be taken for an unconfirmed one is changed on the wire', () => {
  const unconfirmed = new Unconfirmed<{ message: WireMessage }>();
  const numberOf = (fields: object) => {
    let number: unknown;
    const publish = ({ properties }: WireMessage) => (number = properties.headers?.[Header.publishNumber]);
    unconfirmed.send({ message: messageOf(fields) }, true, { publish });
    return number;
  };
  const distinct = [{ messageId: 'a' }, { messageId: 'b' }, { messageId: 'a', routingKey: 'l' }, {}, { body: 'b' }];
  expect(distinct.map(numberOf)).toEqual(distinct.map(() => undefined));
  expect(distinct.map(numberOf)).toEqual([6, 7, 8, 9, 10]);

  for (const index of range(10)) unconfirmed.take(index + 1);
  expect(distinct.map(numberOf)).toEqual(distinct.map(() => undefined));
});
