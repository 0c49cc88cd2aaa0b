// Random sequences of what a client can do. Names are indexes into small pools, so that steps often meet.
import fc from 'fast-check';

export const QUEUES = ['q0', 'q1', 'q2'];
export const EXCHANGES = ['x0', 'x1', 'x2'];
/** Two channels that confirm and one that is transactional share a connection; the last has its own. */
export const CHANNELS = [0, 1, 2, 3];
export const TRANSACTIONAL = 2;
export const ALONE = 3;

const pick = fc.constantFrom;
const weighted = (...choices: [number, fc.Arbitrary<any>][]) =>
  fc.oneof(...choices.map(([weight, arbitrary]) => ({ weight, arbitrary })));
const oneIn = (odds: number, rare: fc.Arbitrary<any>, usual: fc.Arbitrary<any> = fc.constant(undefined)) =>
  weighted([odds - 1, usual], [1, rare]);
const flag = (odds: number) => oneIn(odds, pick(true), pick(false));
const step = (kind: string, fields: Record<string, fc.Arbitrary<any>> = {}) =>
  fc.record({ kind: pick(kind), channel: pick(0, 0, 0, 1, 1, 1, TRANSACTIONAL, ALONE), ...fields });

const queue = pick(...QUEUES);
const exchange = pick(...EXCHANGES);
const key = pick('a', 'a', 'b', 'a.b', 'a.b.c', 'a..c', '');
const pattern = oneIn(2, pick('#', '*', 'a.*', 'a.#', '#.c', '*.b.#', '#.b.#', 'a.*.c'), key);
const headerValue = pick<any>('v', 'v', 'w', 1, true, null);
const headers = { h: oneIn(2, headerValue), i: oneIn(3, headerValue), 'x-h': oneIn(4, headerValue) };

/** Each queue has its own target: RabbitMQ does not order dead letters that two queues send at once. */
function deadLettering(name: string) {
  const next = QUEUES.at(QUEUES.indexOf(name) - 1)!;
  const toNext = pick({ 'x-dead-letter-exchange': '', 'x-dead-letter-routing-key': next });
  const toExchange = fc.record({ 'x-dead-letter-exchange': exchange, 'x-dead-letter-routing-key': oneIn(2, key) });
  return oneIn(4, pick({}), name === QUEUES[0] ? oneIn(4, toNext, toExchange) : toNext);
}

const sharedArguments = {
  'x-message-ttl': oneIn(8, pick(0, 0, 3_600_000)),
  'x-max-length': oneIn(4, pick(0, 1, 2, 3)),
  'x-max-length-bytes': oneIn(10, pick(10, 40, 100)),
  'x-overflow': oneIn(3, pick('drop-head', 'reject-publish', 'reject-publish', 'reject-publish-dlx')),
  'x-single-active-consumer': oneIn(8, pick(true, true, false)),
};
const classicArguments = fc.record({
  ...sharedArguments,
  'x-queue-type': oneIn(2, pick('classic')),
  'x-max-priority': oneIn(3, pick(0, 2, 9)),
});
const quorumArguments = fc.record({
  ...sharedArguments,
  'x-queue-type': pick('quorum'),
  'x-delivery-limit': oneIn(2, pick(0, 1, 2, -1, 2_147_483_647)),
});
const atLeastOnce = pick({ 'x-dead-letter-strategy': 'at-least-once', 'x-overflow': 'reject-publish' });
const wrongArgument = fc.dictionary(
  pick(
    'x-message-ttl',
    'x-max-length',
    'x-max-priority',
    'x-overflow',
    'x-dead-letter-strategy',
    'x-single-active-consumer',
  ),
  pick<any>(-1, 1.5, 'text', true),
  { minKeys: 1, maxKeys: 1 },
);

function declareQueue(name: string) {
  const merged = (...parts: fc.Arbitrary<any>[]) =>
    fc.tuple(...parts, deadLettering(name), oneIn(40, wrongArgument)).map((tables) => Object.assign({}, ...tables));
  const flags = (odds: number) => ({ name: pick(name), exclusive: flag(odds), autoDelete: flag(odds) });
  return fc.oneof(
    step('declareQueue', { ...flags(12), durable: pick(true), arguments: merged(classicArguments) }),
    step('declareQueue', {
      ...flags(80),
      durable: pick(true),
      arguments: merged(quorumArguments, oneIn(3, atLeastOnce)),
    }),
  );
}

const declareExchange = (name: string) =>
  step('declareExchange', {
    name: pick(name),
    type: pick('direct', 'fanout', 'topic', 'headers'),
    durable: oneIn(4, pick(false), pick(true)),
    autoDelete: flag(8),
    internal: flag(20),
    arguments: fc.record({ 'alternate-exchange': oneIn(3, exchange) }),
  });

const bind = step('bind', {
  source: exchange,
  destination: oneIn(4, exchange, queue),
  routingKey: pattern,
  arguments: fc.record({ ...headers, 'x-match': oneIn(2, pick('all', 'any', 'all-with-x', 'any-with-x')) }),
});

const publishing = {
  mandatory: fc.boolean(),
  padding: pick(0, 0, 5, 30),
  properties: fc.record({
    deliveryMode: pick(undefined, 1, 2),
    priority: oneIn(2, pick(0, 1, 4, 5, 40)),
    expiration: oneIn(10, pick('0', '0', '0', '3600000', '3600000', '1.5')),
    headers: fc.record({
      ...headers,
      CC: oneIn(12, fc.array(fc.oneof(key, queue), { maxLength: 2 })),
      BCC: oneIn(12, fc.array(fc.oneof(key, queue), { maxLength: 2 })),
    }),
  }),
};

const anyStep = weighted(
  [16, step('publish', { ...publishing, exchange: pick(''), routingKey: queue })],
  [14, step('publish', { ...publishing, exchange, routingKey: key })],
  [9, step('get', { queue, noAck: flag(6) })],
  [
    8,
    step('consume', {
      queue,
      prefetch: pick(0, 1, 1, 2),
      noAck: flag(10),
      exclusive: flag(15),
      priority: oneIn(5, pick(-1, 1)),
    }),
  ],
  [
    18,
    step('settle', {
      which: fc.nat(7),
      how: pick('ack', 'nack', 'nack', 'reject', 'reject'),
      multiple: flag(3),
      requeue: fc.boolean(),
      unknownTag: flag(40),
    }),
  ],
  [2, step('cancel')],
  [3, step('closeChannel')],
  [1, step('closeConnection', { channel: pick(ALONE) })],
  [3, step('commit', { channel: oneIn(15, pick(0), pick(TRANSACTIONAL)) })],
  [1, step('rollback', { channel: pick(TRANSACTIONAL) })],
  [3, bind],
  [1, step('unbind', { which: fc.nat(7) })],
  [2, fc.oneof(...QUEUES.map(declareQueue), ...EXCHANGES.map(declareExchange))],
  [1, fc.oneof(step('purge', { queue }), step('deleteQueue', { queue }), step('deleteExchange', { exchange }))],
);

/** Ends by taking back every delivery and reading every queue, so that no difference can stay hidden in one. */
const ending = [
  ...CHANNELS.map((channel) => ({ kind: 'closeChannel', channel })),
  ...QUEUES.map((name, index) => ({ kind: 'consume', channel: [0, 1, ALONE][index], queue: name, prefetch: 0 })),
];

export const sequences = fc
  .tuple(
    fc.tuple(...EXCHANGES.map(declareExchange), ...QUEUES.map(declareQueue)),
    fc.array(bind, { minLength: 2, maxLength: 7 }),
    fc.array(anyStep, { minLength: 10, maxLength: 45, size: 'max' }),
  )
  .map((parts): any[] => [...parts.flat(), ...ending]);
