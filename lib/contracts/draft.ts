import type { Codecs } from '../message/codecs.js';
import type { PublishOptions } from '../message/compose.js';
import type { WireMessage } from '../message/message.js';
import { checkPayload } from './check.js';
import { checkUse, isContract, type Contract } from './contract.js';

/** An outgoing message whose exchange and routing key have been resolved. */
export interface ContractDraft {
  routingKey: string;
  payload: unknown;
  options?: PublishOptions;
  /** Throws, or rejects, if the message must not be sent. */
  check?(message: WireMessage): unknown;
}

/** Resolves a routing key or a contract. Every method that sends a message calls this. */
export function draftOf(
  kind: Contract['kind'],
  to: string | Contract,
  payload: unknown,
  options: PublishOptions | undefined,
  codecs: Codecs,
): ContractDraft {
  if (!isContract(to)) return { routingKey: to, payload, options };
  const check = (message: WireMessage): unknown => {
    checkUse(to, kind, options);
    return checkPayload(to, codecs.decode(message), payload);
  };
  const { exchange, routingKey } = to;
  return { routingKey, payload, options: options ? { ...options, exchange } : { exchange }, check };
}
