/** A field whose AMQP type JavaScript cannot tell from the value: a timestamp, a decimal, a 64-bit integer. */
export interface TypedField {
  '!': string;
  value: unknown;
}

/** A value that an AMQP table can hold. */
export type FieldValue = string | number | boolean | null | Buffer | TypedField | FieldValue[] | FieldTable;

/** AMQP headers or arguments. An `undefined` entry is not sent. */
export interface FieldTable {
  [name: string]: FieldValue | undefined;
}

/** The AMQP basic properties, as they travel. */
export interface MessageProperties {
  contentType?: string;
  contentEncoding?: string;
  headers?: FieldTable;
  /** 2 is persistent. */
  deliveryMode?: number;
  priority?: number;
  correlationId?: string;
  replyTo?: string;
  /** Time to live in milliseconds, as a string of digits. */
  expiration?: string;
  messageId?: string;
  /** Seconds since 1970. */
  timestamp?: number;
  type?: string;
  userId?: string;
  appId?: string;
}

/** A message in bytes, with its address. */
export interface WireMessage {
  exchange: string;
  routingKey: string;
  content: Buffer;
  properties: MessageProperties;
}

export const PERSISTENT = 2;
export const TRANSIENT = 1;
