import { hasReplyCode, ReplyCode } from '../../broker/broker-error.js';
import type { BrokerChannel, Delivery } from '../../broker/port.js';
import type { Connector } from '../../connection/connector.js';
import { PERSISTENT, type WireMessage } from '../../message/message.js';
import type { GeneratedNames } from '../../message/stored-format.js';
import { generatedQueue, type PlannedQueue } from '../../topology/plan/topology.js';
import { quote } from '../../util/errors.js';
import { STATE_LOCK } from '../../util/tuning/state-lock.js';
import { sleep } from '../../util/waiting.js';

/** A message in a lock's queue. The one with the highest epoch, and then sequence, has the state. */
export interface StateRecord {
  /** Rises with each new holder. */
  epoch: number;
  sequence: number;
  state?: unknown;
  committedAt?: number;
}

export interface CommittedState {
  state: unknown;
  committedAt: number;
}

/** Changes nothing, since every other record outranks it. Whoever receives it is the queue's active consumer. */
export const PROBE: StateRecord = { epoch: 0, sequence: 0 };

export const outranks = (one: StateRecord, other: StateRecord): boolean =>
  (one.epoch - other.epoch || one.sequence - other.sequence) > 0;

export const messageFor = (queue: string, record: StateRecord, messageId?: string): WireMessage => ({
  exchange: '',
  routingKey: queue,
  content: Buffer.from(JSON.stringify(record)),
  properties: { messageId, deliveryMode: PERSISTENT, contentType: 'application/json' },
});

/** A message that someone else has put there counts as a probe. */
export function recordIn({ content }: Delivery): StateRecord {
  try {
    const record = JSON.parse(content.toString()) as StateRecord;
    return Number.isSafeInteger(record.epoch) && Number.isSafeInteger(record.sequence) ? record : PROBE;
  } catch {
    return PROBE;
  }
}

function withDefaults(queue: PlannedQueue, defaults: PlannedQueue['arguments']): PlannedQueue {
  return { ...queue, arguments: { ...queue.arguments, ...defaults } };
}

/** The lock's own queue, and one with a copy of the latest record, which anyone can read. */
export const planStateLock = (names: GeneratedNames, name: string): PlannedQueue[] => [
  withDefaults(generatedQueue(names.state(name), { 'x-single-active-consumer': true }), {
    'x-consumer-timeout': STATE_LOCK.ackTimeout,
  }),
  withDefaults(generatedQueue(names.stateCopy(name)), { 'x-max-length': 1, 'x-overflow': 'drop-head' }),
];

/** The newest stays unacked, so that it goes back when the channel closes. */
async function newestIn(channel: BrokerChannel, queue: string): Promise<StateRecord | undefined> {
  let newest: { tag: number; record: StateRecord } | undefined;
  for (let count = 0; count < STATE_LOCK.maxCopies; count++) {
    const delivery = await channel.get(queue);
    if (!delivery) break;
    const next = { tag: delivery.tag, record: recordIn(delivery) };
    const [older, newer] = newest && outranks(newest.record, next.record) ? [next, newest] : [newest, next];
    if (older) channel.ack(older.tag, false);
    newest = newer;
  }
  return newest?.record;
}

/** The state that a lock's holder last committed, for display. It works in any process, and does not touch the lock. */
export function readState(
  connector: Connector,
  names: GeneratedNames,
  name: string,
): Promise<CommittedState | undefined> {
  const queue = names.stateCopy(name);
  const read = async (channel: BrokerChannel): Promise<CommittedState | undefined> => {
    let record = await newestIn(channel, queue);
    // The queue looks empty while another reader has the copy.
    for (let tries = 1; !record && tries < STATE_LOCK.copyReads; tries++) {
      await sleep(STATE_LOCK.copyReadPause * tries);
      record = await newestIn(channel, queue);
    }
    return record?.committedAt === undefined ? undefined : { state: record.state, committedAt: record.committedAt };
  };
  return connector.withChannel(`read ${quote(queue)}`, (channel) =>
    read(channel).catch((error: unknown) => {
      if (!hasReplyCode(error, ReplyCode.notFound)) throw error;
      return undefined;
    }),
  );
}
