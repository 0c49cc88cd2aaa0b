import { types } from 'node:util';
import { contentEncodingOf, decodeText, parseBodyFormat, type BodyFormat, type Described } from './body-format.js';
import { DEFAULTS } from '../util/defaults.js';
import { DEFAULT_LIMITS, type Limits } from '../util/limits.js';
import { DecodeError, messageOf, quote } from '../util/errors.js';
import { encodedSize, omitHeaders } from './headers.js';
import { parseJson } from './json.js';
import type { MessageProperties } from './message.js';
import { isBrokerHeader, isOwnHeader } from './stored-format.js';

/** Reads and writes the bodies of one content type. It wins over the built-in handling of that type. */
export interface Codec {
  /** Such as `application/x-msgpack`. Case and parameters do not matter. */
  contentType: string;
  /** Gives the body, before any compression. If it throws, nothing is sent. */
  encode(payload: unknown): Uint8Array;
  /** Gets the body after decompression. If it throws, the message is parked. */
  decode(content: Buffer, properties: MessageProperties): unknown;
}

interface Encoded {
  content: Buffer;
  properties: MessageProperties;
}

const JSON_TYPE = 'application/json';
const JSON_FORMAT = parseBodyFormat(JSON_TYPE);
export const EMPTY_BODY = Buffer.alloc(0);

/** A request with no payload. Some JSON servers, golevelup's among them, requeue an empty body for ever. */
export const NO_PAYLOAD = { content: Buffer.from('{}'), contentType: `${JSON_TYPE}; payload=none` };

export const defaultContentType = (payload: unknown): string =>
  types.isUint8Array(payload) ? 'application/octet-stream' : JSON_TYPE;

/** Payloads to bytes and back, within the limits. */
export class Codecs {
  private readonly custom: Map<string, Codec>;
  private readonly formats = new Map<string, BodyFormat>();

  constructor(
    codecs: readonly Codec[] = [],
    private readonly limits: Limits = DEFAULT_LIMITS,
  ) {
    this.custom = new Map(codecs.map((codec) => [parseBodyFormat(codec.contentType).type, codec]));
  }

  /** Bytes are copied, since their owner may reuse them before they are sent. Any other payload is written as described. */
  encode(payload: unknown, described: Described): Buffer {
    const content = types.isUint8Array(payload) ? Buffer.from(payload) : this.write(payload, this.formatOf(described));
    if (content.length > this.limits.bodySize) throw new Error(this.tooLarge(content));
    return content;
  }

  /** Throws a `DecodeError` and nothing else. With `raw`, only the limits apply. */
  decode(message: Encoded, raw = false): unknown {
    this.checkLimits(message);
    try {
      if (message.properties.contentType === NO_PAYLOAD.contentType) return raw ? Buffer.alloc(0) : undefined;
      if (raw) return Buffer.from(message.content);
      const format = this.formatOf(message.properties);
      let { content } = message;
      for (let step = format.compressions.length - 1; step >= 0 && content.length > 0; step--) {
        content = format.compressions[step]!.expand(content, { maxOutputLength: this.limits.decompressedSize });
      }
      return this.read(content, format, message);
    } catch (error) {
      throw this.toDecodeError(error);
    }
  }

  /** As `decode`, but a compressed body expands off the event loop. `size` is the body's bytes once expanded. */
  async decodeLarge(message: Encoded, raw = false): Promise<{ payload: unknown; size: number }> {
    let { content } = message;
    if (raw || !this.isCompressed(message.properties))
      return { payload: this.decode(message, raw), size: content.length };
    this.checkLimits(message);
    try {
      const format = this.formatOf(message.properties);
      const options = { maxOutputLength: this.limits.decompressedSize };
      for (const compression of [...format.compressions].reverse()) {
        if (content.length > 0) content = await compression.expandInBackground(content, options);
      }
      return { payload: this.read(content, format, message), size: content.length };
    } catch (error) {
      throw this.toDecodeError(error);
    }
  }

  /** Also returns false for invalid properties. Decoding then reports the error. */
  isCompressed(properties: Described): boolean {
    try {
      return contentEncodingOf(properties) !== undefined && this.formatOf(properties).compressions.length > 0;
    } catch {
      return false;
    }
  }

  /** For showing a message that may be broken: what cannot be decoded stays bytes. */
  decodeOrBytes(message: Encoded): unknown {
    try {
      return this.decode(message);
    } catch {
      return message.content;
    }
  }

  private checkLimits({ content, properties }: Encoded): void {
    if (content.length > this.limits.bodySize) throw new DecodeError(this.tooLarge(content));
    // Our own headers on a copy must not push a message that once fitted over the limit.
    if (properties.headers && encodedSize(properties.headers) > this.limits.headerSize && this.overflows(properties)) {
      throw new DecodeError(
        `The headers are over limits.headerSize (${this.limits.headerSize} bytes) or nested too deep.`,
      );
    }
  }

  private toDecodeError(error: unknown): DecodeError {
    if (error instanceof DecodeError) return error;
    const reason =
      (Object(error) as { code?: unknown }).code === 'ERR_BUFFER_TOO_LARGE'
        ? `it expands past limits.decompressedSize (${this.limits.decompressedSize} bytes)`
        : messageOf(error);
    return new DecodeError(`The body cannot be decoded: ${reason}.`, { cause: error });
  }

  private overflows({ headers }: MessageProperties): boolean {
    return (
      encodedSize(omitHeaders(headers, (name) => isOwnHeader(name) || isBrokerHeader(name))) > this.limits.headerSize
    );
  }

  private read(expanded: Buffer, format: BodyFormat, { content, properties }: Encoded): unknown {
    const codec = this.custom.get(format.type);
    if (codec || format.kind === 'binary') {
      // A handler that writes into its payload must not change the retry, the dead letter or a stream's fingerprint.
      // A codec may return views of its input.
      const own = expanded === content ? Buffer.from(content) : expanded;
      return codec ? codec.decode(own, properties) : own;
    }
    const text = decodeText(expanded, format.charset);
    if (format.kind === 'text') return text;
    return text === '' ? undefined : parseJson(text);
  }

  private write(payload: unknown, format: BodyFormat): Buffer {
    const codec = this.custom.get(format.type);
    let content: Buffer = codec ? Buffer.from(codec.encode(payload)) : this.writeText(payload, format);
    for (const compression of format.compressions) content = compression.compress(content);
    return content;
  }

  private writeText(payload: unknown, { type, kind, charset }: BodyFormat): Buffer {
    if (payload === undefined) return EMPTY_BODY;
    if (charset !== 'utf-8') throw new Error(`Text is written as UTF-8. To send ${charset}, pass a Buffer.`);
    const text: unknown = kind === 'json' ? JSON.stringify(payload) : payload;
    if (typeof text === 'string') return Buffer.from(text);
    throw new Error(
      `A payload of type ${typeof payload} cannot be written as ${quote(type)}. Pass a string or a Buffer, or register a codec.`,
    );
  }

  private formatOf(described: Described): BodyFormat {
    const { contentType } = described;
    const contentEncoding = contentEncodingOf(described);
    if (contentEncoding === undefined && (contentType === JSON_TYPE || contentType === undefined)) return JSON_FORMAT;
    const key = `${contentType ?? ''}\n${contentEncoding ?? ''}`;
    let format = this.formats.get(key);
    if (!format) {
      if (this.formats.size >= DEFAULTS.formatCacheSize) this.formats.clear();
      this.formats.set(key, (format = parseBodyFormat(contentType, contentEncoding)));
    }
    return format;
  }

  private tooLarge(content: Buffer): string {
    return `The body of ${content.length} bytes is over limits.bodySize (${this.limits.bodySize} bytes).`;
  }
}
