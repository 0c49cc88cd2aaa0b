/** A field whose AMQP type JavaScript cannot tell from the value: a timestamp, a decimal, a 64-bit integer. */
export interface TypedField {
  /** amqplib's name for the type, such as `timestamp`. */
  '!': string;
  /** The value, as amqplib takes it for that type. */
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
  /** The body's media type. */
  contentType?: string;
  /** Its compression or, from some clients, its charset. */
  contentEncoding?: string;
  /** Free-form fields, which a headers exchange routes by. */
  headers?: FieldTable;
  /** 2 is persistent. */
  deliveryMode?: number;
  /** 0 to 255; higher goes first. */
  priority?: number;
  /** Ties a reply to its request. */
  correlationId?: string;
  /** The queue for the reply. */
  replyTo?: string;
  /** Time to live in milliseconds, as a string of digits. */
  expiration?: string;
  /** Identifies the message. A duplicate has the same id. */
  messageId?: string;
  /** Seconds since 1970. */
  timestamp?: number;
  /** The publisher's own name for this kind of message. */
  type?: string;
  /** The publisher's login, which the broker has checked. */
  userId?: string;
  /** The publishing application. */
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
