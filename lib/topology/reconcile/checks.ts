// Checks whether a message can be published, or a queue consumed, given what the broker has said about the topology.
import { hasReplyCode, ReplyCode } from '../../broker/broker-error.js';
import type { BindingDefinition } from '../../broker/port.js';
import { destinationOf } from '../../message/compose.js';
import type { WireMessage } from '../../message/message.js';
import { quote, TopologyError } from '../../util/errors.js';
import { partitionCountIn } from '../plan/partitions.js';
import { routeOf, type KnownTopology } from '../plan/routing.js';
import { endsOf, exchangeId, isStream, livesOnOneNode, queueId } from '../plan/topology.js';
import { isMissing, isOutage, partitionCountError, OUTAGE_ADVICE } from './declarer.js';
import type { Progress } from './progress.js';

export function feedsExclusiveQueue(
  known: KnownTopology,
  { destination, destinationType }: BindingDefinition,
): boolean {
  return destinationType === 'queue' && known.planned.queue(destination)?.exclusive === true;
}

/** A queue that is planned as a plain one, and found with partitions, may only be published to. */
export function unplannedPartitionsError(known: KnownTopology, name: string): TopologyError | undefined {
  const existing = partitionCountIn(known.queue(name)?.arguments['x-delivery-limit']);
  return existing && !known.planned.queue(name)?.partitions
    ? partitionCountError(name, existing, undefined)
    : undefined;
}

/** Why a queue that was found on the broker must not be consumed as it is planned. */
export function consumeError(known: KnownTopology, name: string): TopologyError | undefined {
  if (!isStream(known.queue(name))) return unplannedPartitionsError(known, name);
  return new TopologyError(
    `Queue ${quote(name)} is a stream. Its consumer would skip all that came while the application was down, so use @StreamConsumer, or bind a queue of another name.`,
  );
}

export const notAStream = (queue: string): TopologyError =>
  new TopologyError(`${quote(queue)} is a queue, and no stream. Use @QueueConsumer for it, or choose another name.`);

/** The stream is missing or cannot be read yet, through no fault of this application. */
export class StreamUnavailable extends TopologyError {}

/** If `error` says that a stream is missing which another application has to make. */
export function awaitedStream(known: KnownTopology, name: string, error: unknown): StreamUnavailable | undefined {
  const refusal = error instanceof TopologyError ? error.cause : error;
  if (!known.planned.queue(name)?.isExternal || !isMissing(refusal)) return undefined;
  return new StreamUnavailable(
    `The stream ${quote(name)} does not exist, so its reader waits for it. Start the service that declares it, or give @StreamConsumer the options to declare it with.`,
    { cause: error },
  );
}

/** If `error` says that the connection's node has no copy of the stream to read, as just after that node has started. */
export function missingReplica(name: string, error: unknown): StreamUnavailable | undefined {
  const refusal = error instanceof TopologyError ? error.cause : error;
  if (!hasReplyCode(refusal, ReplyCode.preconditionFailed) || !refusal.message.includes('running replica'))
    return undefined;
  return new StreamUnavailable(
    `The RabbitMQ node that this application is connected to has no running replica of the stream ${quote(name)}, so its reader waits. That is normal while the node starts. If it lasts, give the node one with rabbitmq-streams add_replica.`,
    { cause: error },
  );
}

/**
 * Whether a consumer's problem lasts until someone changes the application's options or rights. Other problems come
 * from the state of the broker, and end by themselves.
 */
export const isMisconfiguration = (problem: Error): boolean =>
  problem instanceof TopologyError && !(problem instanceof StreamUnavailable) && !isOutage(problem.cause);

export const streamOperationError = (action: string, name: string): TopologyError =>
  new TopologyError(
    `Cannot ${action}: ${quote(name)} is a stream, and messages cannot be taken out of one. Read it with @StreamConsumer.`,
  );

/** For a message with a decimal in its headers, which would close the connection at a stream. */
export function decimalHeaderError(known: KnownTopology, message: WireMessage): TopologyError | undefined {
  const queues =
    message.exchange === ''
      ? [message.routingKey]
      : routeOf(known, message).bindings.flatMap((binding) =>
          binding.destinationType === 'queue' ? binding.destination : [],
        );
  const stream = queues.find((name) => isStream(known.queue(name)));
  if (stream === undefined) return undefined;
  return new TopologyError(
    `The message for ${destinationOf(message)} was not sent: the stream ${quote(stream)} cannot store a decimal header. Send it as text.`,
  );
}

/** Why a queue cannot be consumed for now, if the broker says or suggests that its node is down. */
export function outageError(
  known: KnownTopology,
  { refused, stalled }: Progress,
  name: string,
): TopologyError | undefined {
  const refusal = refused.get(queueId(name));
  if (refusal) return isOutage(refusal.cause) ? refusal : undefined;
  const queue = stalled.has(queueId(name)) ? known.queue(name) : undefined;
  if (!queue || !livesOnOneNode(queue)) return undefined;
  return new TopologyError(`RabbitMQ does not answer for ${quote(name)}, as when its node is down. ${OUTAGE_ADVICE}`);
}

/**
 * A declaration that the message must wait for. Otherwise some of its queues could confirm it while another is still
 * missing. A message sent directly to a queue need not wait, because the broker returns it if that queue is missing.
 */
export function pendingDeclarationFor(
  known: KnownTopology,
  { unconfirmed }: Progress,
  message: WireMessage,
): Promise<void> | undefined {
  if (message.exchange === '') return undefined;
  const { exchanges, bindings } = routeOf(known, message);
  const ids = [...Array.from(exchanges, exchangeId), ...bindings.map((binding) => endsOf(binding)[1])];
  return ids.map((id) => unconfirmed.get(id)).find(Boolean);
}

/**
 * The error for a message with an unreachable queue on its route. It must not be sent: the other queues would confirm
 * it, and nobody would learn that one had missed it.
 */
export function routeError(known: KnownTopology, progress: Progress, message: WireMessage): TopologyError | undefined {
  const { bindings } = routeOf(known, message);
  // The only known route is through the alternate exchange. Either another application's binding takes the message
  // first, or the broker returns it, so it cannot be lost silently.
  if (bindings.length === 1 && bindings[0]!.source !== message.exchange) return undefined;
  for (const binding of bindings) {
    const refusal = progress.brokenRouteError(binding);
    // An exclusive queue misses what is sent during an outage anyway, and the lost connection may still hold it.
    if (!refusal || feedsExclusiveQueue(known, binding)) continue;
    return new TopologyError(
      `The message for ${destinationOf(message)} was not sent: it is bound for ${quote(binding.destination)}, which is out of reach. ${refusal.message}`,
      { cause: refusal },
    );
  }
  return undefined;
}
