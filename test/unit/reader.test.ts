import { expect, test } from '@jest/globals';
import { Reader } from '../../lib/consuming/pipeline/reader.js';
import { nextTurn } from '../support/manual-clock.js';
import { deferred } from '../support/waiting.js';

const messageOf = (name: string, size: number, source = 'q'): any => ({
  name,
  size,
  source,
  delivery: { properties: {} },
});

function reading(decode: (message) => Promise<void> | undefined = () => undefined) {
  const decoded: string[] = [];
  const services: any = { codecs: { isCompressed: () => false }, limits: { consumerBytes: 100 } };
  const read = (message) => (decoded.push(message.name), reader.charge(message), decode(message));
  const reader: Reader = new Reader(services, 2, read, () => undefined);
  return { reader, decoded };
}

test('messages are decoded in order while they fit the budget, and one always fits', () => {
  const { reader, decoded } = reading();
  const [a, b, c] = [messageOf('a', 150), messageOf('b', 90), messageOf('c', 1)];
  [a, b, c].forEach((message) => reader.add(message));
  expect([decoded, reader.hasRoomFor(messageOf('d', 9)), reader.hasRoomFor(messageOf('d', 10))]).toEqual([
    ['a'],
    true,
    false,
  ]);
  reader.release([a]);
  expect(decoded).toEqual(['a', 'b', 'c']);
});

test('none passes a message that is decoded off the event loop', async () => {
  const slow = deferred();
  const { reader, decoded } = reading(({ name }) => (name === 'a' ? slow.promise : undefined));
  [messageOf('a', 1), messageOf('c', 1)].forEach((message) => reader.add(message));
  expect(decoded).toEqual(['a']);
  slow.resolve();
  await nextTurn();
  expect(decoded).toEqual(['a', 'c']);
});

test('a source that has used up the budget leaves the others their share, and its messages can be taken out', () => {
  const { reader, decoded } = reading();
  ['a', 'b'].forEach((name) => reader.add(messageOf(name, 100)));
  ['c', 'd'].forEach((name) => reader.add(messageOf(name, 30, 'other')));
  expect([decoded, reader.take('q'), reader.waitingCount]).toMatchObject([['a', 'c'], [{ name: 'b' }], 1]);
});
