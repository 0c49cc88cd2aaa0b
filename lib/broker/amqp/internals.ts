// All that this library uses of amqplib beyond its documented API. test/interop/amqplib.test.ts fails when one changes.
import { Readable, Writable } from 'node:stream';
import type { Channel, ChannelModel, Message } from 'amqplib';
import type { MessageProperties } from '../../message/message.js';
import { refuse } from '../../util/checks.js';
import { BrokerError } from '../broker-error.js';

interface InnerConnection {
  /** The agreed frame size. Headers that overflow it would cost the connection, on every resend. */
  frameMax: number;
  /** The connection has closed, perhaps before anyone could listen for that. */
  expectSocketClose: boolean;
  stream: Writable;
}

interface MethodSender {
  rpc(method: number, fields: object, expectedReply: number): Promise<unknown>;
}

/** The fields of `basic.publish`, and the properties, as amqplib encodes them. */
type PublishFrames = MessageProperties & { exchange: string; routingKey: string; mandatory: boolean };

interface MessageSender {
  sendMessage(fields: PublishFrames, properties: PublishFrames, content: Buffer): boolean;
}

function unsupported(part: string): never {
  return refuse(
    `This version of amqplib has no ${part}, which nestjs-warren cannot be safe without. Install amqplib 2.4.`,
  );
}

export function innerConnection(model: ChannelModel): InnerConnection {
  const inner = model.connection as Partial<InnerConnection>;
  if (typeof inner.frameMax !== 'number') unsupported('connection.frameMax');
  if (typeof inner.expectSocketClose !== 'boolean') unsupported('connection.expectSocketClose');
  if (!(inner.stream instanceof Writable)) unsupported('connection.stream');
  return inner as InnerConnection;
}

/** The encoded frames of a channel that are not yet written to the socket, in order. */
export function pendingFrames(model: ChannelModel, channel: Channel): Readable {
  const { channels } = model.connection as { channels?: ({ buffer?: unknown } | null)[] };
  const buffer = channels?.[(channel as unknown as { ch: number }).ch]?.buffer;
  return buffer instanceof Readable && buffer.readableObjectMode ? buffer : unsupported('connection.channels[].buffer');
}

const methodId = (classId: number, method: number): number => (classId << 16) + method;

const METHODS = {
  'confirm.select': methodId(85, 10),
  'tx.select': methodId(90, 10),
  'tx.commit': methodId(90, 20),
  'tx.rollback': methodId(90, 30),
};

export type MethodName = keyof typeof METHODS;

/** amqplib has no transactions, and its confirm channel keeps a callback for each message. Its channel can send any method. */
export function methodSender(channel: Channel): (name: MethodName) => Promise<unknown> {
  const sender = channel as unknown as MethodSender;
  if (typeof sender.rpc !== 'function') unsupported('channel.rpc');
  return (name) => sender.rpc(METHODS[name], { nowait: false }, METHODS[name] + 1);
}

/** amqplib's `publish` makes each headers object a prototype, which costs V8 more than all the encoding. This is its next step. */
export function messageSender(channel: Channel): (frames: PublishFrames, content: Buffer) => boolean {
  const sender = channel as unknown as MessageSender;
  if (typeof sender.sendMessage !== 'function') unsupported('channel.sendMessage');
  return (frames, content) => sender.sendMessage(frames, frames, content);
}

/** To settle a message, amqplib reads nothing of it but the tag. */
export const withTag = (deliveryTag: number): Message => ({ fields: { deliveryTag } }) as Message;

const CLOSE_FRAME = /(\d{3}) \([A-Z_-]+\) with message "(.*)"$/s;

/** amqplib reports a close frame as prose; this recovers its reply code and text. */
export function translateError(error: Error): Error {
  const [, replyCode, replyText] = CLOSE_FRAME.exec(error.message) ?? [];
  if (replyText !== undefined) return new BrokerError(Number(replyCode), replyText);
  const { code } = error as { code?: unknown };
  return typeof code === 'number' && code >= 300 ? new BrokerError(code, error.message) : error;
}

/** The broker took the login and refused the virtual host. amqplib drops its reason. */
export const wasRefusedAtOpen = (error: Error): boolean =>
  error.message.startsWith('Expected ConnectionOpenOk; got <ConnectionClose');
