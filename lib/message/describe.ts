import { inspect } from 'node:util';
import { LOGGING } from '../util/defaults.js';
import { printable, quote, RpcRemoteError } from '../util/errors.js';
import { asText, asTexts } from './headers.js';
import type { MessageProperties } from './message.js';

/** An error in a form that fits a header or a log line. */
export interface ErrorSummary {
  name: string;
  message: string;
  stack?: string;
  /** As JSON, what an `RpcException` held, whether it was thrown here or by a remote handler. */
  details?: string;
  /** The chain of `Error.cause`, nearest first, one to a line. */
  cause?: string;
}

function cut(text: string, bytes: number): string {
  const encoded = Buffer.from(text.slice(0, bytes + 1));
  return encoded.length <= bytes
    ? encoded.toString()
    : `${encoded.toString('utf8', 0, bytes - 3).replace(/\ufffd$/, '')}…`;
}

/**
 * Accepts any thrown value. The fields are truncated so that a dead letter's headers fit well within one AMQP frame.
 */
export function summarize(error: unknown): ErrorSummary {
  const causes: string[] = [];
  for (let each = causeOf(error); each !== undefined && causes.length < LOGGING.maxCauses; each = causeOf(each)) {
    const { name, message } = outline(each);
    causes.push([`${name}: ${cut(message, 256)}`, detailsOf(each)].filter(Boolean).join(' '));
  }
  const details = detailsOf(error);
  return {
    ...outline(error),
    stack: stackOf(error),
    ...(details !== undefined && { details: cut(details, 768) }),
    ...(causes.length > 0 && { cause: cut(causes.join('\n'), 768) }),
  };
}

/** Anything can be thrown, including `null` and primitives. */
const propertyOf = (value: unknown, key: string): unknown => Reflect.get(Object(value), key);

const causeOf = (error: unknown): unknown => propertyOf(error, 'cause') ?? undefined;

/** Recognises Nest's `RpcException` by its method, because this layer must not import Nest. */
function detailsOf(error: unknown): string | undefined {
  const { getError, error: held } = Object(error) as Partial<Record<'getError' | 'error', unknown>>;
  const details = error instanceof RpcRemoteError ? error.details : typeof getError === 'function' ? held : undefined;
  if (details === undefined || typeof details === 'string') return undefined;
  try {
    return JSON.stringify(details);
  } catch {
    return inspect(details, { breakLength: Infinity });
  }
}

function textOf(error: unknown): string {
  return asText(propertyOf(error, 'message')) ?? asText(error) ?? inspect(error, { breakLength: Infinity });
}

function stackOf(error: unknown): string | undefined {
  const stack = asText(propertyOf(error, 'stack'));
  const text = textOf(error);
  return stack === undefined
    ? undefined
    : cut(
        stack.replace(text, () => cut(text, 256)),
        2048,
      );
}

/** It leaves the stack unread, since V8 formats that on first use. */
function outline(error: unknown): ErrorSummary {
  const name = propertyOf(error, 'name');
  const response = propertyOf(error, 'response');
  // A ValidationPipe's findings are in its response; its message says only "Bad Request Exception".
  const findings = asTexts(propertyOf(response, 'message'))?.join('; ');
  const text = textOf(error);
  const className = 'stack' in Object(error) ? asText((error as object).constructor?.name) : undefined;
  return {
    name: cut((name === 'Error' ? className : asText(name)) || 'Error', 128),
    message: cut(findings ? `${text}: ${findings}` : text, 1024),
  };
}

export function describeError(error: unknown): string {
  const { name, message } = outline(error);
  return printable(`${name}: ${message}`);
}

export function describeMessage(message: {
  queue: string;
  attempt: number;
  delivery: { properties: MessageProperties };
}): string {
  const { messageId, correlationId } = message.delivery.properties;
  const id = messageId ?? correlationId;
  return `${id === undefined ? 'a message with no id' : `message ${quote(id)}`} from ${quote(message.queue)}, attempt ${message.attempt}`;
}
