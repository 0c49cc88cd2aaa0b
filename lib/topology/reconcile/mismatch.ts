import { hasReplyCode, ReplyCode } from '../../broker/broker-error.js';
import { formatInterval } from '../../broker/stream-interval.js';
import type { FieldValue } from '../../message/message.js';
import type { QueueOrExchange } from '../plan/topology.js';

/** One way in which what exists differs from a declaration. `undefined` means that the argument is absent. */
export interface Mismatch {
  argument: string;
  wanted: FieldValue | undefined;
  /** `unknown` when the broker cut its reply short. */
  current: { value: FieldValue | undefined } | 'unknown';
}

type Flag = 'durable' | 'autoDelete' | 'internal' | 'type';

const FLAGS: Record<string, Flag | undefined> = {
  durable: 'durable',
  auto_delete: 'autoDelete',
  internal: 'internal',
  type: 'type',
};
const TEXT_ARGUMENT = /exchange$|routing-key$/;

function parseValue(argument: string, text: string): FieldValue {
  if (TEXT_ARGUMENT.test(argument)) return text;
  if (text === 'true' || text === 'false') return text === 'true';
  if (!/^-?\d+$/.test(text)) return text;
  // RabbitMQ 4 reports an age in milliseconds, and does not accept it so.
  return argument === 'x-max-age' ? formatInterval(Number(text)) : Number(text);
}

/** AMQP cannot describe an existing queue or exchange, but a refused declaration names one difference. */
export function mismatchIn(error: unknown, item: QueueOrExchange): Mismatch | undefined {
  if (!hasReplyCode(error, ReplyCode.preconditionFailed)) return undefined;
  const argument = /inequivalent arg '([^']+)'/.exec(error.message)?.[1];
  if (argument === undefined) return undefined;
  const flag = FLAGS[argument];
  const flags: Partial<Record<Flag, FieldValue>> = item;
  const wanted = flag ? flags[flag] : item.arguments[argument];
  const found = /but current is (?:none|(?:the value )?'(.*?)'(?: of type '\w+')?)$/s.exec(error.message);
  if (!found) return { argument, wanted, current: 'unknown' };
  return { argument, wanted, current: { value: found[1] === undefined ? undefined : parseValue(argument, found[1]) } };
}

/** The declaration with one flag or argument changed to the value that exists. */
export function adopt<Planned extends QueueOrExchange>(
  item: Planned,
  argument: string,
  value: FieldValue | undefined,
): Planned {
  const flag = FLAGS[argument];
  return flag ? { ...item, [flag]: value } : { ...item, arguments: { ...item.arguments, [argument]: value } };
}
