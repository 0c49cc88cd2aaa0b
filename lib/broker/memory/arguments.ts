import { isDeepStrictEqual } from 'node:util';
import { LONGEST_TTL } from '../../util/limits.js';
import { parseInterval } from '../stream-interval.js';
import type { TypedField } from '../../message/message.js';
import type { DeadLetterRoute } from './deaths.js';
import type { Argument, Arguments } from './encoding.js';
import { notModelled, preconditionFailed, resource } from './refusals.js';
import { crash } from './stream-format.js';
import type { Traits } from './versions.js';

export type QueueType = 'classic' | 'quorum' | 'stream';

/** Where a consumer of a stream begins: a number is an offset, and times are in milliseconds. */
export type StreamStart = 'first' | 'last' | 'next' | number | { time: number } | { age: number };

/** What a queue's arguments ask for. A limit that is not set is Infinity. */
export interface QueueSettings {
  readonly messageTtl: number;
  readonly expires: number;
  readonly maxLength: number;
  readonly maxBytes: number;
  readonly maxPriority: number;
  readonly overflow: string;
  readonly deliveryLimit: number | undefined;
  readonly singleActiveConsumer: boolean;
  readonly deadLetter: DeadLetterRoute | undefined;
  readonly atLeastOnce: boolean;
  readonly ackTimeout: number | undefined;
  readonly maxAge: number;
  readonly segmentBytes: number | undefined;
}

/** Returns RabbitMQ's error text if the argument is invalid. */
type Check = (argument: Argument, all: Arguments) => string | undefined;

const isInteger = (type: string): boolean => /^((unsigned)?(byte|short)|(un)?signedint|long)$/.test(type);
const unacceptable = (type: string): string => `{unacceptable_type,${type}}`;

const integer =
  (least: number, most = Infinity, excess = 'value_too_large'): Check =>
  ({ type, value }) => {
    if (!isInteger(type)) return `"expected integer, got ${type}"`;
    const number = value as number;
    if (number < least) return number === 0 ? '{value_zero,0}' : `{value_negative,${number}}`;
    return number > most ? `{${excess},${number}}` : undefined;
  };

const ofType =
  (wanted: string): Check =>
  ({ type }) =>
    type === wanted ? undefined : unacceptable(type);

const oneOf =
  (complaint: string, ...allowed: string[]): Check =>
  ({ type, value }) =>
    type !== 'longstr' ? unacceptable(type) : allowed.some((each) => each === value) ? undefined : complaint;

const deadLetterKey: Check = ({ type }, all) => {
  if (type !== 'longstr') return unacceptable(type);
  return all.has('x-dead-letter-exchange') ? undefined : 'routing_key_but_no_dlx_defined';
};

const interval: Check = ({ type, value }) =>
  type !== 'longstr' ? unacceptable(type) : parseInterval(value) ? undefined : 'invalid_max_age';

const ACK_TIMEOUT = 'x-consumer-timeout';
const MAX_AGE = 'x-max-age';
const SEGMENT_SIZE = 'x-stream-max-segment-size-bytes';
const OFFSET = 'x-stream-offset';

/** Every modelled argument, in the order in which RabbitMQ checks them. */
const CHECKS: Record<string, Check> = {
  'x-expires': integer(1, LONGEST_TTL),
  'x-message-ttl': integer(0, LONGEST_TTL),
  'x-dead-letter-exchange': ofType('longstr'),
  'x-dead-letter-routing-key': deadLetterKey,
  'x-dead-letter-strategy': oneOf('invalid_dlx_strategy', 'at-most-once', 'at-least-once'),
  'x-max-length': integer(0),
  'x-max-length-bytes': integer(0),
  'x-max-priority': integer(0, 255, 'max_value_exceeded'),
  'x-overflow': oneOf('invalid_overflow', 'drop-head', 'reject-publish', 'reject-publish-dlx'),
  'x-single-active-consumer': ofType('bool'),
  [ACK_TIMEOUT]: integer(0),
  'x-queue-type': ofType('longstr'),
  'x-quorum-initial-group-size': integer(1),
  [MAX_AGE]: interval,
  [SEGMENT_SIZE]: integer(0),
  'x-delivery-limit': () => undefined,
};

const DEAD_LETTERING = ['x-dead-letter-exchange', 'x-dead-letter-routing-key'];
const LENGTHS = ['x-max-length', 'x-max-length-bytes'];
const MODES = ['x-overflow', 'x-single-active-consumer', 'x-queue-type'];

/** The arguments of each type of queue, in the order in which RabbitMQ compares them. */
const KNOWN: Record<QueueType, string[]> = {
  classic: ['x-expires', 'x-message-ttl', ...DEAD_LETTERING, ...LENGTHS, 'x-max-priority', ...MODES],
  quorum: [
    ...[...DEAD_LETTERING, 'x-dead-letter-strategy', 'x-expires', ...LENGTHS, ...MODES],
    ...['x-quorum-initial-group-size', 'x-delivery-limit', 'x-message-ttl', ACK_TIMEOUT],
  ],
  stream: ['x-max-length-bytes', 'x-queue-type', MAX_AGE, SEGMENT_SIZE],
};

/** A version that does not know an argument neither checks nor compares it. */
export function knownArguments(args: Arguments, traits: Traits): Arguments {
  return traits.queuesTimeOutAcks ? args : new Map([...args].filter(([name]) => name !== ACK_TIMEOUT));
}

export function refuseUnmodelled(args: Arguments, modelled: readonly string[], owner: string): void {
  for (const name of args.keys()) if (!modelled.includes(name)) throw notModelled(`arg '${name}' for ${owner}`);
}

/** Throws an error that names any argument which this broker does not model, so that none is silently ignored. */
export function modelledQueueType(name: string, args: Arguments): QueueType {
  const queue = resource('queue', name);
  refuseUnmodelled(args, Object.keys(CHECKS), queue);
  const limit = args.get('x-delivery-limit');
  if (limit && !isInteger(limit.type)) throw notModelled(`arg 'x-delivery-limit' of type '${limit.type}' for ${queue}`);
  const type = args.get('x-queue-type')?.value ?? 'classic';
  if (type === 'classic' || type === 'quorum' || type === 'stream') return type;
  throw notModelled(`arg 'x-queue-type' with ${show(type)} for ${queue}`);
}

function check(name: string, test: Check, args: Arguments, owner: string): void {
  const argument = args.get(name);
  const complaint = argument && test(argument, args);
  if (complaint) throw preconditionFailed(`invalid arg '${name}' for ${owner}: ${complaint}`);
}

const notForType = (name: string, queue: string, type: QueueType): Error =>
  preconditionFailed(`invalid arg '${name}' for ${queue} of queue type rabbit_${type}_queue`);

export function parseQueueArguments(name: string, type: QueueType, args: Arguments, traits: Traits): QueueSettings {
  const queue = resource('queue', name);
  const exchange = args.get('x-dead-letter-exchange');
  if (exchange && exchange.type !== 'longstr') {
    throw preconditionFailed(`invalid type '${exchange.type}' for arg 'x-dead-letter-exchange' in ${queue}`);
  }
  for (const [key, test] of Object.entries(CHECKS)) {
    if (KNOWN[type].includes(key)) check(key, test, args, queue);
  }
  const foreign = [...args.keys()].find((key) => !KNOWN[type].includes(key));
  if (foreign) throw notForType(foreign, queue, type);

  const value = <T>(key: string, fallback: T): T => (args.get(key)?.value as T | undefined) ?? fallback;
  return {
    messageTtl: value('x-message-ttl', Infinity),
    expires: value('x-expires', Infinity),
    maxLength: value('x-max-length', Infinity),
    maxBytes: value('x-max-length-bytes', Infinity),
    maxPriority: args.has('x-max-priority') ? Math.max(value('x-max-priority', 0), traits.leastMaxPriority) : 0,
    overflow: value('x-overflow', 'drop-head'),
    deliveryLimit: value('x-delivery-limit', traits.quorum.defaultDeliveryLimit),
    singleActiveConsumer: value('x-single-active-consumer', false),
    deadLetter: exchange && {
      exchange: exchange.value as string,
      routingKey: value<string | undefined>('x-dead-letter-routing-key', undefined),
    },
    atLeastOnce: value<string>('x-dead-letter-strategy', '') === 'at-least-once',
    ackTimeout: value<number | undefined>(ACK_TIMEOUT, undefined),
    maxAge: parseInterval(value(MAX_AGE, '')) ?? Infinity,
    segmentBytes: value<number | undefined>(SEGMENT_SIZE, undefined),
  };
}

function parseStart({ type, value }: Argument, queue: string, traits: Traits): StreamStart {
  if (value === 'first' || value === 'last' || value === 'next') return value;
  if (isInteger(type)) return value as number;
  if (type === 'timestamp') return { time: ((value as TypedField).value as number) * 1000 };
  const age = parseInterval(value);
  if (age) return { age };
  if (typeof value !== 'string' || traits.stream.hasOldTexts) throw crash();
  const complaint = `{invalid_stream_offset_arg,{longstr,<<"${value}">>}}`;
  throw preconditionFailed(`invalid arg '${OFFSET}' for ${queue}: ${complaint}`);
}

export function parseConsumerArguments(
  { name, type }: { name: string; type: QueueType },
  args: Arguments,
  traits: Traits,
): { priority: number; ackTimeout: number | undefined; start: StreamStart | undefined } {
  const queue = resource('queue', name);
  refuseUnmodelled(args, ['x-priority', ACK_TIMEOUT, OFFSET], `a consumer of ${queue}`);
  check('x-priority', integer(-Infinity), args, queue);
  const foreign = { classic: [ACK_TIMEOUT, OFFSET], quorum: [OFFSET], stream: [ACK_TIMEOUT, 'x-priority'] }[type];
  for (const key of foreign) if (args.has(key)) throw notForType(key, queue, type);
  check(ACK_TIMEOUT, integer(0), args, queue);
  const value = (key: string): number | undefined => args.get(key)?.value as number | undefined;
  const offset = args.get(OFFSET);
  const start = offset && parseStart(offset, queue, traits);
  return { priority: value('x-priority') ?? 0, ackTimeout: value(ACK_TIMEOUT), start };
}

const show = (value: unknown): string => `'${typeof value === 'object' ? JSON.stringify(value) : (value as string)}'`;

const inequivalent = (owner: string, name: string, received: string, current: string): Error =>
  preconditionFailed(`inequivalent arg '${name}' for ${owner}: received ${received} but current is ${current}`);

export function assertSame(owner: string, name: string, received: unknown, current: unknown): void {
  if (!isDeepStrictEqual(received, current)) throw inequivalent(owner, name, show(received), show(current));
}

export function assertSameArgument(owner: string, name: string, received: Arguments, current: Arguments): void {
  const [given, kept] = [received.get(name), current.get(name)];
  if (given && kept) return assertSame(owner, name, given.value, kept.value);
  const describe = (argument?: Argument): string =>
    argument ? `the value ${show(argument.value)} of type '${argument.type}'` : 'none';
  if (given ?? kept) throw inequivalent(owner, name, describe(given), describe(kept));
}

/** RabbitMQ 4 compares ages in milliseconds, and reports them so. */
function withAgeInMilliseconds(args: Arguments): Arguments {
  const age = parseInterval(args.get(MAX_AGE)?.value);
  return age ? new Map(args).set(MAX_AGE, { type: 'longstr', value: age }) : args;
}

export function assertSameQueueArguments(
  owner: string,
  type: QueueType,
  received: Arguments,
  current: Arguments,
  traits: Traits,
): void {
  if (traits.stream.comparesAges)
    [received, current] = [withAgeInMilliseconds(received), withAgeInMilliseconds(current)];
  for (const name of KNOWN[type]) {
    const isDefaultType = name === 'x-queue-type' && type === 'classic' && (received.get(name)?.value ?? type) === type;
    if (!isDefaultType) assertSameArgument(owner, name, received, current);
  }
}
