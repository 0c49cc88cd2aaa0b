import type { Delivery } from '../broker/port.js';
import { isRecord } from '../util/checks.js';
import { defaultContentType, EMPTY_BODY, type Codecs } from '../message/codecs.js';
import { destinationOf } from '../message/compose.js';
import { printable, RpcRemoteError, UnroutableError } from '../util/errors.js';
import { asCount, asText } from '../message/headers.js';
import type { FieldTable, MessageProperties, WireMessage } from '../message/message.js';
import { Header } from '../message/stored-format.js';

/** One reply. A lone `result`, or any number of `item`s and an `end`; an `error` may cut either short. */
export type Reply =
  | { kind: 'result'; value: unknown }
  | { kind: 'item'; value: unknown; index?: number }
  | { kind: 'end'; count?: number }
  /** `details` is absent when the caller may not know more. */
  | { kind: 'error'; details?: unknown; isUnserved?: boolean };

export interface ReplyBody {
  content: Buffer;
  properties: MessageProperties;
  /** The protocol that wrote it, if not the native one. */
  protocol?: RpcProtocol;
}

/** How replies look on the wire. Both calls throw on a body that they cannot handle. */
export interface RpcProtocol {
  /** Whether a stream's items are numbered, and its caller reports how many it has taken. */
  readonly isPaced: boolean;
  write(reply: Reply, codecs: Codecs): ReplyBody;
  read(delivery: Delivery, codecs: Codecs): Reply;
  /** A written item as a lone result, where both have the same body. */
  asResult?(item: ReplyBody): ReplyBody;
}

/** The items that a server may send ahead of what its caller has taken. */
export const STREAM_WINDOW = 256;
/** In `warren-rpc-taken`: the caller wants no more. */
export const CANCELLED = -1;

/** The deadline rides in the correlation id: amqplib and the broker spend more on one header than on the rest of a small call. */
export const correlationIdOf = (id: string, deadline: number): string => `${id}@${Math.ceil(deadline)}`;

/** Where the user chose the correlation id, which several calls may share, ours travels in a header. */
export const callIdOf = ({ headers, correlationId = '' }: MessageProperties): string =>
  (headers && asText(headers[Header.rpcCall])) ?? correlationId;

/** Milliseconds since 1970; NaN for another client's id. */
export function deadlineIn(correlationId = ''): number {
  const mark = correlationId.lastIndexOf('@');
  return mark < 0 ? NaN : Number(correlationId.slice(mark + 1));
}

export const NO_DETAIL = 'Internal server error';

export function bodyOf(value: unknown, codecs: Codecs, headers?: FieldTable): ReplyBody {
  const properties: MessageProperties = {
    contentType: defaultContentType(value),
    headers,
    correlationId: undefined,
    replyTo: undefined,
  };
  return { content: codecs.encode(value, properties), properties };
}

function summaryOf(details: unknown): string {
  const message = isRecord(details) ? (details.message ?? details.code) : details;
  return (
    (Array.isArray(message) ? message.join('; ') : asText(message)) ??
    (details === undefined ? NO_DETAIL : 'see details')
  );
}

export function remoteError(request: WireMessage, { details, isUnserved }: Extract<Reply, { kind: 'error' }>): Error {
  const { exchange, routingKey } = request;
  if (isUnserved)
    return new UnroutableError(
      exchange,
      routingKey,
      `A queue took the request for ${destinationOf(request)}, but no handler there serves it.`,
    );
  return new RpcRemoteError(
    `The handler of ${destinationOf(request)} failed: ${printable(summaryOf(details).slice(0, 1000))}`,
    details,
  );
}

/** A result is the bare payload, so that any AMQP client can call or serve. All else is marked in headers. */
export const NATIVE_PROTOCOL: RpcProtocol = {
  isPaced: true,

  write(reply, codecs) {
    switch (reply.kind) {
      case 'result':
        return bodyOf(reply.value, codecs);
      case 'item':
        return bodyOf(reply.value, codecs, { [Header.rpcItem]: reply.index });
      case 'end':
        return { content: EMPTY_BODY, properties: { headers: { [Header.rpcEnd]: reply.count } } };
      case 'error': {
        const message = reply.isUnserved ? 'No handler serves this request' : summaryOf(reply.details);
        return bodyOf({ message, details: reply.details }, codecs, {
          [Header.rpcError]: reply.isUnserved ? 'unserved' : 'failed',
        });
      }
    }
  },

  asResult: ({ content, properties }) => ({ content, properties: { ...properties, headers: undefined } }),

  read(delivery, codecs) {
    const { headers } = delivery.properties;
    const value = codecs.decode(delivery);
    if (headers?.[Header.rpcItem] !== undefined)
      return { kind: 'item', value, index: asCount(headers[Header.rpcItem]) };
    if (headers?.[Header.rpcEnd] !== undefined) return { kind: 'end', count: asCount(headers[Header.rpcEnd]) };
    if (headers?.[Header.rpcError] === undefined) return { kind: 'result', value };
    return {
      kind: 'error',
      details: isRecord(value) ? value.details : value,
      isUnserved: headers[Header.rpcError] === 'unserved',
    };
  },
};
