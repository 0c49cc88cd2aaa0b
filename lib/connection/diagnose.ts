import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import {
  fieldsOf,
  ConfigurationError,
  ConnectionError,
  messageOf,
  printable,
  TopologyError,
  type RabbitError,
} from '../util/errors.js';
import { isChannelLimit } from './channel-budget.js';

const TLS_REFUSAL = /CERT|^ERR_(TLS|SSL|OSSL)_|^UNABLE_TO_/;

/** Advice for a connection or channel limit. It is not fatal, since it clears when other clients disconnect. */
function limitAdvice(cause: unknown, reason: string): string | undefined {
  if (isChannelLimit(cause)) return 'Raise max-channels, or close other connections of this user.';
  if (hasReplyCode(cause, ReplyCode.notAllowed) && /connection limit/i.test(reason))
    return 'Raise max-connections; each application takes two.';
  return undefined;
}

/** RabbitMQ refuses some declarations by closing the whole connection. */
function topologyProblem(cause: unknown, reason: string): TopologyError | undefined {
  if (cause instanceof TopologyError) return cause;
  if (hasReplyCode(cause, ReplyCode.internalError) && reason.includes('transient_nonexcl_queues')) {
    const advice = 'Make the queue exclusive, or durable with expires.';
    return new TopologyError(`This RabbitMQ refuses queues that are neither durable nor exclusive. ${advice}`, {
      cause,
    });
  }
  if (!hasReplyCode(cause, ReplyCode.commandInvalid)) return undefined;
  return new TopologyError(`RabbitMQ refused the topology: ${reason}. Is the exchange type's plugin enabled?`, {
    cause,
  });
}

/** Why an attempt to connect failed, and whether trying again is pointless. */
export function diagnose(
  cause: unknown,
  address: string,
  hasOtherAddresses: boolean,
): { problem: RabbitError; isFinal: boolean } {
  const reason = printable(messageOf(cause)).replace(/\.$/, '');
  if (cause instanceof ConfigurationError) return { problem: cause, isFinal: true };
  const limit = limitAdvice(cause, reason);
  if (limit)
    return {
      problem: new ConnectionError(`Cannot connect to ${address}: ${reason}. ${limit}`, { cause }),
      isFinal: false,
    };
  const refusedTopology = topologyProblem(cause, reason);
  if (refusedTopology) return { problem: refusedTopology, isFinal: true };

  const isLogin = hasReplyCode(cause, ReplyCode.accessRefused) || hasReplyCode(cause, ReplyCode.notAllowed);
  const isTls = TLS_REFUSAL.test(String(fieldsOf(cause).code));
  const advice = isLogin ? ' Check the user, password and virtual host.' : '';
  const problem = new ConnectionError(`Cannot connect to ${address}: ${reason}.${advice}`, { cause });
  return { problem, isFinal: isLogin || (isTls && !hasOtherAddresses) };
}
