import { inspect } from 'node:util';

/** The base of every error that this library raises. */
export abstract class RabbitError extends Error {
  /** Stable across releases, unlike the message. */
  abstract readonly code: string;
}

/** Options or decorators are wrong. */
export class ConfigurationError extends RabbitError {
  override readonly name = 'ConfigurationError';
  readonly code = 'CONFIGURATION';
}

/** The broker cannot be reached, refused the login, or was lost under a call. */
export class ConnectionError extends RabbitError {
  override readonly name = 'ConnectionError';
  readonly code = 'CONNECTION';
}

/** A queue or exchange is missing, differs from its options, or may not be declared. */
export class TopologyError extends RabbitError {
  override readonly name = 'TopologyError';
  readonly code = 'TOPOLOGY';
}

/** No queue took the message, or no handler serves the request. */
export class UnroutableError extends RabbitError {
  override readonly name = 'UnroutableError';
  readonly code = 'UNROUTABLE';

  constructor(
    /** Where it was sent; empty for the default exchange. */
    readonly exchange: string,
    /** The key that nothing matched. */
    readonly routingKey: string,
    message = describeUnroutable(exchange, routingKey),
  ) {
    super(message);
  }
}

function describeUnroutable(exchange: string, routingKey: string): string {
  return exchange === ''
    ? `No queue is named ${quote(routingKey)}. Declare it, start its consumer, or pass an exchange.`
    : `No queue is bound to exchange ${quote(exchange)} for key ${quote(routingKey)}. ` +
        'Bind one, or pass mandatory: false if the message may go unheard.';
}

/** For a message that the broker returned. `advice` is that broker's own, if it has any. */
export function returnedError(
  { exchange, routingKey }: { exchange: string; routingKey: string },
  advice: string | undefined,
  problem = describeUnroutable(exchange, routingKey),
): UnroutableError {
  return new UnroutableError(exchange, routingKey, advice === undefined ? problem : `${problem} ${advice}`);
}

/** `not-sent` never reaches the broker; `refused` reached it and was turned down; `unknown` may be delivered. */
export type PublishOutcome = 'not-sent' | 'refused' | 'unknown';

/** A publish was refused, too large, over the buffer's limit, or not confirmed in time. */
export class PublishError extends RabbitError {
  override readonly name = 'PublishError';
  readonly code = 'PUBLISH';

  constructor(
    message: string,
    /** What is known of the message. */
    readonly outcome: PublishOutcome,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

/** No reply came in time. The handler may still have run. */
export class RpcTimeoutError extends RabbitError {
  override readonly name = 'RpcTimeoutError';
  readonly code = 'RPC_TIMEOUT';
  /** Empty for the default exchange. */
  readonly exchange: string;
  /** With no exchange, a queue's name. */
  readonly routingKey: string;
  /** In milliseconds. */
  readonly timeout: number;

  constructor(message: string, call: { exchange?: string; routingKey?: string; timeout?: number } & ErrorOptions = {}) {
    super(message, call);
    this.exchange = call.exchange ?? '';
    this.routingKey = call.routingKey ?? '';
    this.timeout = call.timeout ?? 0;
  }
}

/** The remote handler failed. */
export class RpcRemoteError extends RabbitError {
  override readonly name = 'RpcRemoteError';
  readonly code = 'RPC_REMOTE';

  constructor(
    message: string,
    /** The content of the handler's `RpcException` or 4xx `HttpException`. */
    readonly details?: unknown,
  ) {
    super(message);
  }
}

/** A body cannot be read: it is malformed, past a limit, or in an unknown format. */
export class DecodeError extends RabbitError {
  override readonly name = 'DecodeError';
  readonly code = 'DECODE';
}

/** A handler outlasted its `timeout`. */
export class HandlerTimeoutError extends RabbitError {
  override readonly name = 'HandlerTimeoutError';
  readonly code = 'HANDLER_TIMEOUT';
}

/** The memory broker's `idle` or `advance` waited in vain. The message names what is busy. */
export class IdleTimeoutError extends RabbitError {
  override readonly name = 'IdleTimeoutError';
  readonly code = 'IDLE_TIMEOUT';
}

/** Throw it from a handler to send the message to the dead-letter queue without retries. */
export class NonRetryableError extends RabbitError {
  override readonly name: string = 'NonRetryableError';
  readonly code = 'NON_RETRYABLE';
}

/** Makes control characters visible, so that text from a message cannot forge log lines or steer a terminal. */
export function printable(text: string): string {
  return text.replace(
    /[\p{Cc}\u2028\u2029\u202a-\u202e\u2066-\u2069]/gu,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );
}

export function quote(text: string): string {
  return `"${printable(text)}"`;
}

/** A value that was refused. An object or a connection string may hold a password, so only its kind is shown. */
export function describeValue(value: unknown): string {
  if (typeof value === 'string' && /:\/\/|password/i.test(value)) return 'a connection string';
  return inspect(value, { depth: -1, maxStringLength: 40 });
}

export function messageOf(error: unknown): string {
  const { message, code } = fieldsOf(error);
  // A refused dual-stack connect is an AggregateError with a code and no message.
  return typeof message === 'string' && message !== '' ? message : String(code ?? error);
}

/** Reads properties from a value of any type, such as a thrown one. `null` and `undefined` have none. */
export function fieldsOf(value: unknown): Record<string, unknown> {
  return Object(value) as Record<string, unknown>;
}
