import { formatInterval, parseInterval } from '../../broker/stream-interval.js';
import { toFieldTable } from '../../message/headers.js';
import type { FieldTable } from '../../message/message.js';
import { refuse } from '../../util/checks.js';
import { toMilliseconds } from '../../util/duration.js';
import type { QueueOptions } from './options.js';
import type { PlannedQueue } from './topology.js';

const SEGMENT_SIZE = 'x-stream-max-segment-size-bytes';
const RABBITMQ_SEGMENT_BYTES = 500_000_000;
const SMALLEST_SEGMENT_BYTES = 1024;
const SEGMENTS_PER_LIMIT = 10;

const KEPT = 'A stream is always durable, and stays until it is deleted.';
const NO_DEAD_LETTERS = 'A stream has no dead letters of its own; each group of consumers has.';

/** The options that a stream cannot have, and what to know about each. */
const UNSUPPORTED: Partial<Record<keyof QueueOptions, string>> = {
  exclusive: KEPT,
  autoDelete: KEPT,
  expires: KEPT,
  messageTtl: 'Use maxAge to delete old messages.',
  maxLength: 'Use maxLengthBytes to limit its size.',
  overflow: 'A full stream always deletes its oldest messages.',
  maxPriority: 'A stream is read in the order in which it was written.',
  singleActiveConsumer: 'Give @StreamConsumer a group, which one instance reads at a time.',
  partitions: 'Give @StreamConsumer concurrency and orderBy to handle keys side by side.',
  replaces: 'Bind the stream beside the old queue, and let that one drain.',
  deliveryLimit: NO_DEAD_LETTERS,
  deadLetterExchange: NO_DEAD_LETTERS,
  deadLetterRoutingKey: NO_DEAD_LETTERS,
};

export function planStream(options: QueueOptions & { name: string }): PlannedQueue {
  const { name, maxAge, maxLengthBytes } = options;
  for (const [option, advice] of Object.entries(UNSUPPORTED) as [keyof QueueOptions, string][]) {
    const value = options[option];
    if (value !== undefined && value !== false) refuse(`A stream does not support ${option}. Remove it. ${advice}`);
  }
  if (options.durable === false) refuse(`A stream does not support durable: false. Remove it. ${KEPT}`);
  if (maxLengthBytes === 0) refuse("A stream's maxLengthBytes must be above 0. Leave it out for no limit.");

  const given: FieldTable = { ...toFieldTable(options.arguments ?? {}), 'x-queue-type': 'stream' };
  if (given['x-max-age'] !== undefined) {
    if (maxAge !== undefined) refuse("maxAge and arguments['x-max-age'] say the same thing. Keep maxAge.");
    if (!parseInterval(given['x-max-age'])) refuse("arguments['x-max-age'] must be like '7D'. Use maxAge instead.");
  }
  if (maxAge !== undefined) given['x-max-age'] = formatInterval(toMilliseconds(maxAge, 'maxAge'));
  const defaults: FieldTable = {};
  if (maxLengthBytes !== undefined) {
    given['x-max-length-bytes'] = maxLengthBytes;
    // RabbitMQ deletes whole segments. With its own size, a smaller stream would lose all its messages at once.
    const segment = Math.max(SMALLEST_SEGMENT_BYTES, Math.ceil(maxLengthBytes / SEGMENTS_PER_LIMIT));
    if (segment < RABBITMQ_SEGMENT_BYTES) defaults[SEGMENT_SIZE] = segment;
  }
  return {
    name,
    durable: true,
    exclusive: false,
    autoDelete: false,
    arguments: { ...defaults, ...given },
    stated: Object.keys(given),
    generated: false,
  };
}
