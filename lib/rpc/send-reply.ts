import type { ReceivedMessage } from '../receiving/received-message.js';
import type { Codecs } from '../message/codecs.js';
import { asText } from '../message/headers.js';
import { Header } from '../message/stored-format.js';
import type { Limits } from '../util/limits.js';
import { describeError, describeMessage } from '../message/describe.js';
import type { Log } from '../util/logger.js';
import type { Telemetry } from '../telemetry/telemetry.js';
import { reasonOf } from '../publishing/refusals.js';
import { ignore } from '../util/waiting.js';
import { callIdOf, CANCELLED, NATIVE_PROTOCOL, type Reply, type ReplyBody, type RpcProtocol } from './protocol.js';
import type { Replier } from './replier.js';
import { fieldsOf } from '../util/errors.js';

export interface RequestServices {
  replier: Replier;
  codecs: Codecs;
  limits: Limits;
  logger: Log;
  telemetry: Telemetry;
}

/** Callers that give several calls one correlation id tell their replies apart by these: ours, and golevelup's. */
const ECHOED_HEADERS = [Header.rpcCall, 'X-Request-ID'];

/** `sent` is called once the reply is written, or never will be. */
export function sendReply(
  { replier, logger, codecs }: RequestServices,
  request: ReceivedMessage,
  body: ReplyBody,
  sent: () => void = ignore,
): void {
  const { replyTo, correlationId, headers } = request.delivery.properties;
  const send = ({ content, properties }: ReplyBody, fail: (error: unknown) => void): void => {
    properties.correlationId = correlationId;
    if (headers) {
      for (const name of ECHOED_HEADERS) {
        const value = asText(headers[name]);
        if (value !== undefined) properties.headers = { [name]: value, ...properties.headers };
      }
    }
    replier.add({ message: { exchange: '', routingKey: replyTo!, content, properties }, line: '', sent, fail });
  };
  send(body, (error) => {
    const details = `The reply was not sent: ${reasonOf(body, fieldsOf(error).cause)}.`;
    logger.error(`Cannot answer ${describeMessage(request)}. ${details}`);
    replier.streams.get(callIdOf(request.delivery.properties))?.(CANCELLED);
    send((body.protocol ?? NATIVE_PROTOCOL).write({ kind: 'error', details }, codecs), sent);
  });
}

/** Answers a request that no handler could be run for. */
export function refuseRequest(
  services: RequestServices,
  protocol: RpcProtocol,
  request: ReceivedMessage,
  reply: Reply,
  why: unknown,
): void {
  services.logger.warn(`Cannot serve ${describeMessage(request)}: ${describeError(why)} — the caller is told.`);
  services.telemetry.process(request.queue, request.delivery, request.attempt)?.end('failed', why);
  sendReply(services, request, protocol.write(reply, services.codecs), () => request.ack());
}
