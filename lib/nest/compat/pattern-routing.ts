import { RmqRecord, type MessageHandler } from '@nestjs/microservices';
import { catchError, isObservable, throwError } from 'rxjs';
import type { Invoke, Job } from '../../consuming/pipeline/job.js';
import { isRecord } from '../../util/checks.js';
import { DEFAULTS } from '../../util/defaults.js';
import { DecodeError, messageOf, quote, UnroutableError } from '../../util/errors.js';
import { decodeEnvelope, NEST_PROTOCOL } from '../../rpc/nest-protocol.js';
import type { RpcProtocol } from '../../rpc/protocol.js';
import type { RequestHandler } from '../../rpc/request-job.js';
import type { PlannedHandler } from '../../runtime/planned-handler.js';
import type { Routing } from '../../runtime/routing.js';
import { discloseAsNest } from '../invocation/error-rules.js';
import { linkToJob, wasFiltered } from '../invocation/method-steps.js';
import type { NestHandlers } from '../invocation/nest-handlers.js';
import { PatternContexts } from './pattern-context.js';
import type { QueuePlan } from '../../runtime/queue-plan.js';
import { replyPropertiesOf } from './rmq-record.js';
import type { PatternRoute, PatternTable } from './pattern-table.js';
import type { Codecs } from '../../message/codecs.js';
import type { ReceivedMessage } from '../../receiving/received-message.js';

interface Packet {
  pattern: string;
  data: unknown;
  isRequest: boolean;
}

/** A handler may return an `RmqRecord` to set its reply's properties. */
const PROTOCOL: RpcProtocol = {
  ...NEST_PROTOCOL,
  write(reply, codecs) {
    if (!('value' in reply) || !(reply.value instanceof RmqRecord)) return NEST_PROTOCOL.write(reply, codecs);
    const { data, options = {} } = reply.value as RmqRecord<unknown>;
    return { ...NEST_PROTOCOL.write({ ...reply, value: data }, codecs), properties: replyPropertiesOf(options) };
  },
};

/** The error that an exception filter answered with. As on Nest's transport, the caller gets it as it is. */
class FilterError {
  constructor(readonly error: unknown) {}
}

/**
 * An exception filter responds by returning a failing Observable. If it throws or returns nothing, it has not chosen an
 * error for the caller.
 */
function markFilterErrors(handler: MessageHandler, job: Job): MessageHandler {
  const mark = (error: unknown): unknown => {
    const { caught } = job;
    job.caught ??= { error };
    return caught && !wasFiltered(caught) ? error : new FilterError(error);
  };
  return (data, context) =>
    handler(data, context).then((result: unknown) =>
      isObservable(result) ? result.pipe(catchError((error) => throwError(() => mark(error)))) : result,
    );
}

const disclose: RequestHandler['disclose'] = (original, filtered) =>
  filtered instanceof FilterError ? filtered.error : discloseAsNest(original, original);

/** Serves the queue of the `patterns` option. */
export function routingByPattern(plan: QueuePlan, codecs: Codecs, nest: NestHandlers, table: PatternTable): Routing {
  const { ack, prefetch = DEFAULTS.prefetch } = plan.handlers[0].options;
  const contexts = new PatternContexts(ack === 'manual', prefetch);
  const handlers = new Map<PatternRoute, PlannedHandler>();

  const handlerOf = (route: PatternRoute): PlannedHandler => {
    const name = route.methods.map((method) => method.name).join(' and ');
    const invoke: Invoke = (payload, context, job) => {
      const { pattern, data, isRequest } = payload as Packet;
      const rmqContext = contexts.create(job.first, context, pattern, isRequest);
      const handler = isRequest ? markFilterErrors(route.handler, job) : route.handler;
      linkToJob(rmqContext, job);
      nest.run(handler, data, rmqContext, job);
    };
    // Methods that share an event pattern run together, with the options of the first one that has retries.
    const planned = plan.handlers.filter((handler) => route.methods.some((method) => method.name === handler.name));
    const chosen = planned.find(({ schedule }) => schedule.retries > 0) ?? planned[0]!;
    const handler = { ...chosen, name, invoke, disclose };
    handlers.set(route, handler);
    return handler;
  };

  const packetOf = ({ delivery }: ReceivedMessage): Packet => {
    const body = decodeEnvelope(delivery, codecs);
    if (!isRecord(body) || body.pattern === undefined)
      throw new DecodeError("The body is not Nest's envelope of pattern and data.");
    const pattern = typeof body.pattern === 'string' ? body.pattern : JSON.stringify(body.pattern);
    return { pattern, data: body.data, isRequest: Boolean(delivery.properties.replyTo) && body.id !== undefined };
  };

  return {
    protocol: PROTOCOL,
    match(message) {
      const body = packetOf(message);
      const route = table.find(body.pattern, message);
      return { handler: route && (handlers.get(route) ?? handlerOf(route)), isRequest: body.isRequest, body };
    },
    unmatched(message) {
      const pattern = quote(packetOf(message).pattern.slice(0, 200));
      const key = message.exchange === '' ? '' : ` under the key ${quote(message.routingKey)}`;
      return new UnroutableError('', message.queue, `No handler has the pattern ${pattern}${key}.`);
    },
    detailsOf: (error) => ({ status: 'error', message: messageOf(error) }),
  };
}
