import type { FieldTable, FieldValue, MessageProperties, TypedField, WireMessage } from '../../message/message.js';

// No bytes are written: values are copied as amqplib would encode and then decode them, and refused as it refuses them.

const LARGEST_TABLE = 65_536;
const LONGEST_SHORT_STRING = 255;

/** A method's argument, with RabbitMQ's name for its type. */
export interface Argument {
  readonly type: string;
  readonly value: FieldValue;
}
export type Arguments = ReadonlyMap<string, Argument>;

const scratch = Buffer.alloc(8);
/** The encoded size of what is being copied. */
let size = 0;

interface NumberType {
  readonly name: string;
  readonly bytes: number;
  roundTrip(value: number): number;
}

function fixed(name: string, format: 'Int8' | 'UInt8' | `${'' | 'U'}Int${16 | 32}BE` | `${'Float' | 'Double'}BE`) {
  const bytes = scratch[`write${format}`](0);
  return { name, bytes, roundTrip: (value: number) => (scratch[`write${format}`](value), scratch[`read${format}`]()) };
}

function wide(name: string, format: 'BigInt64BE' | 'BigUInt64BE', largest: bigint): NumberType {
  const roundTrip = (value: number): number => {
    scratch[`write${format}`](value === Number(largest) ? largest : BigInt(value));
    return Number(scratch[`read${format}`]());
  };
  return { name, bytes: 8, roundTrip };
}

const BYTE = fixed('byte', 'Int8');
const SHORT = fixed('short', 'Int16BE');
const INT = fixed('signedint', 'Int32BE');
const LONG = wide('long', 'BigInt64BE', 2n ** 63n - 1n);
const DOUBLE = fixed('double', 'DoubleBE');
const UNSIGNED_BYTE = fixed('unsignedbyte', 'UInt8');
const UNSIGNED_INT = fixed('unsignedint', 'UInt32BE');
const TIMESTAMP = wide('timestamp', 'BigUInt64BE', 2n ** 64n - 1n);

const EXPLICIT_TYPES = new Map(
  Object.entries({
    'byte int8': BYTE,
    'short int16': SHORT,
    'int int32': INT,
    'long int64': LONG,
    'unsignedbyte uint8': UNSIGNED_BYTE,
    'unsignedshort uint16': fixed('unsignedshort', 'UInt16BE'),
    'unsignedint uint32': UNSIGNED_INT,
    'double float64': DOUBLE,
    float: fixed('float', 'FloatBE'),
    timestamp: TIMESTAMP,
  }).flatMap(([names, type]) => names.split(' ').map((name): [string, NumberType] => [name, type])),
);

function guessType(value: number): NumberType {
  if (!Number.isInteger(value) || value >= 2 ** 63 || value < -(2 ** 63)) return DOUBLE;
  const magnitude = value < 0 ? -value - 1 : value;
  return magnitude < 2 ** 7 ? BYTE : magnitude < 2 ** 15 ? SHORT : magnitude < 2 ** 31 ? INT : LONG;
}

const isTyped = (value: unknown): value is TypedField =>
  typeof value === 'object' && value !== null && Object.hasOwn(value, '!');

export const isTable = (value: unknown): value is FieldTable =>
  typeof value === 'object' && value !== null && !Array.isArray(value) && !Buffer.isBuffer(value);

/** RabbitMQ's name for the type that a value is sent as. */
export function typeName(field: unknown): string {
  const [type, value] = isTyped(field) ? [field['!'], field.value] : [typeof field, field];
  if (type === 'number') return guessType(value as number).name;
  if (type === 'string') return 'longstr';
  if (type === 'boolean') return 'bool';
  if (type !== 'object') return EXPLICIT_TYPES.get(type)?.name ?? type;
  return value === null ? 'void' : Array.isArray(value) ? 'array' : Buffer.isBuffer(value) ? 'binary' : 'table';
}

function text(value: string, lengthBytes: 1 | 4): string {
  const bytes = Buffer.byteLength(value);
  if (lengthBytes === 1 && bytes > LONGEST_SHORT_STRING) throw new RangeError('A field name holds at most 255 bytes');
  size += lengthBytes + bytes;
  // Only text outside ASCII can hold a lone surrogate, which UTF-8 replaces.
  return bytes === value.length ? value : Buffer.from(value).toString();
}

function checkSize(): void {
  if (size <= LARGEST_TABLE) return;
  throw new RangeError(`Encoded field table (headers or arguments) exceeds the ${LARGEST_TABLE} byte encoding buffer`);
}

function setField(target: FieldTable, name: string, value: FieldValue): void {
  if (name !== '__proto__') target[name] = value;
  else Object.defineProperty(target, name, { value, enumerable: true, writable: true, configurable: true });
}

function table(source: FieldTable): FieldTable {
  const copy: FieldTable = {};
  size += 4;
  for (const name in source) {
    const value = source[name];
    if (value !== undefined) setField(copy, text(name, 1), field(value));
  }
  checkSize();
  return copy;
}

function nestedTable(source: unknown): FieldValue {
  if (!isTable(source)) throw new TypeError('The value of an explicit table must be a table');
  const copy = table(source);
  return Object.hasOwn(copy, '!') ? { '!': 'table', value: copy } : copy;
}

function decimal(value: unknown): FieldValue {
  const { places, digits } = value as { places: number; digits?: number };
  if (!(places >= 0 && places < 256) || digits === undefined) {
    throw new TypeError(`Decimal value must be {'places': 0..255, 'digits': uint32}, got ${JSON.stringify(value)}`);
  }
  size += 5;
  return { '!': 'decimal', value: { places: Math.trunc(places), digits: UNSIGNED_INT.roundTrip(digits) } };
}

function field(source: unknown): FieldValue {
  size++;
  checkSize();
  const typed = isTyped(source);
  const type = typed ? source['!'] : typeof source;
  const value = typed ? source.value : source;
  switch (type) {
    case 'string':
      return text(value as string, 4);
    case 'number': {
      const number = value as number;
      const guessed = guessType(number);
      size += guessed.bytes;
      return number === 0 ? 0 : typed ? guessed.roundTrip(number) : number;
    }
    case 'boolean':
      size++;
      return Boolean(value);
    case 'decimal':
      return decimal(value);
    case 'table':
      return nestedTable(value);
    case 'object':
      if (value === null) return null;
      if (isTable(value)) return nestedTable(value);
      size += 4;
      if (!Buffer.isBuffer(value)) return Array.from(value as unknown[], field);
      size += value.length;
      return Buffer.from(value);
  }
  const explicit = EXPLICIT_TYPES.get(type);
  if (!explicit) throw new TypeError(`Unknown type to encode: ${type}`);
  size += explicit.bytes;
  const number = explicit.roundTrip(value as number);
  return explicit === TIMESTAMP ? { '!': 'timestamp', value: number } : number;
}

export function encodeName(name: string, value: string): string {
  // No UTF-16 unit takes more than three bytes, so most names need no measuring here.
  if (
    typeof value !== 'string' ||
    (value.length > LONGEST_SHORT_STRING / 3 && Buffer.byteLength(value) > LONGEST_SHORT_STRING)
  ) {
    throw new TypeError(`Field '${name}' is the wrong type; must be a string (up to 255 chars)`);
  }
  return text(value, 1);
}

const optionalName = (name: string, value: string | undefined): string | undefined =>
  value === undefined || value === null ? undefined : encodeName(name, value);

function optionalNumber(name: string, type: NumberType, value: number | undefined): number | undefined {
  if (value === undefined || value === null) return undefined;
  if (typeof value !== 'number' || Number.isNaN(value)) {
    throw new TypeError(`Field '${name}' is the wrong type; must be a number (but not NaN)`);
  }
  size += type.bytes;
  const surelyFits = Number.isSafeInteger(value) && value > 0 && (value < 256 || type === TIMESTAMP);
  return surelyFits ? value : type.roundTrip(value);
}

function encodeTable(source: FieldTable | undefined): FieldTable {
  size = 0;
  return table(source ?? {});
}

export function encodeArguments(source: FieldTable = {}): Arguments {
  const entries = Object.entries(encodeTable(source)) as [string, FieldValue][];
  return new Map(entries.map(([name, value]) => [name, { type: typeName(source[name]), value }]));
}

/** Encoding always gives a message a table of headers, as amqplib does. */
export type EncodedProperties = MessageProperties & { headers: FieldTable };

export interface EncodedMessage extends WireMessage {
  readonly properties: EncodedProperties;
  readonly propertyBytes: number;
}

export function encodeMessage({ exchange, routingKey, content, properties: given }: WireMessage): EncodedMessage {
  if (!Buffer.isBuffer(content)) throw new TypeError('content is not a buffer');
  const headers = encodeTable(given.headers);
  const properties: EncodedProperties = {
    contentType: optionalName('contentType', given.contentType),
    contentEncoding: optionalName('contentEncoding', given.contentEncoding),
    headers,
    deliveryMode: optionalNumber('deliveryMode', UNSIGNED_BYTE, given.deliveryMode),
    priority: optionalNumber('priority', UNSIGNED_BYTE, given.priority),
    correlationId: optionalName('correlationId', given.correlationId),
    replyTo: optionalName('replyTo', given.replyTo),
    expiration: optionalName('expiration', given.expiration?.toString()),
    messageId: optionalName('messageId', given.messageId),
    timestamp: optionalNumber('timestamp', TIMESTAMP, given.timestamp),
    type: optionalName('type', given.type),
    userId: optionalName('userId', given.userId),
    appId: optionalName('appId', given.appId),
  };
  const propertyFlagBytes = 2;
  return {
    propertyBytes: propertyFlagBytes + size,
    exchange: encodeName('exchange', exchange),
    routingKey: encodeName('routingKey', routingKey),
    content: Buffer.from(content),
    properties,
  };
}

/** A deep copy of a table that has been encoded before. */
export function copyTable(source: FieldTable): FieldTable {
  const copy = { ...source };
  for (const name in copy) {
    const value = copy[name];
    if (typeof value === 'object') copy[name] = copyField(value);
  }
  return copy;
}

function copyField(value: FieldValue): FieldValue {
  if (typeof value !== 'object' || value === null) return value;
  if (Array.isArray(value)) return value.map(copyField);
  return Buffer.isBuffer(value) ? Buffer.from(value) : copyTable(value as FieldTable);
}
