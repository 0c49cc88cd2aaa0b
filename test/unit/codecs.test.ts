import { brotliCompressSync, deflateSync, gzipSync } from 'node:zlib';
import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { Codecs } from '../../lib/message/codecs.js';
import { DEFAULT_LIMITS } from '../../lib/util/limits.js';
import { DecodeError } from '../../lib/util/errors.js';

const codecs = new Codecs();
const message = (content, contentType?: string, contentEncoding?: string, headers?) => ({
  content: Buffer.from(content),
  properties: { contentType, contentEncoding, headers },
});
const decode = (...body: Parameters<typeof message>) => codecs.decode(message(...body));

const json = '{"name":"Zoë €"}';
const utf16 = (text: string) => Buffer.from(text, 'utf16le');
const windows1252 = Buffer.from('{"name":"Zo\xeb \x80"}', 'latin1');

test.each<[string, unknown, string?, string?]>([
  ['no content type', json],
  ['an empty content type', json, ''],
  ['another letter case and spaces', json, ' Application/JSON ; Charset="UTF-8"'],
  ['a +json suffix', json, 'application/cloudevents+json; version=1'],
  ['text/json', json, 'text/json'],
  ['a UTF-8 byte-order mark', `\ufeff${json}`],
  ['line breaks around it', `\r\n${json}\r\n`],
  ['UTF-16 with a mark and no charset', utf16(`\ufeff${json}`)],
  ["UTF-16 in Java's byte order", utf16(`\ufeff${json}`).swap16(), 'application/json; charset=UTF-16'],
  ['UTF-16LE by its charset', utf16(json), 'application/json;charset=utf-16le'],
  ['windows-1252', windows1252, 'application/json; charset=windows-1252'],
  ["Spring's charset in the encoding", json, 'application/json', 'UTF-8'],
  ["Python's name for a charset", windows1252, 'application/json', 'cp1252'],
  ["Python's spelling of UTF-8", json, 'application/json', 'utf_8'],
  ['identity', json, undefined, 'identity'],
  ['gzip', gzipSync(json), 'application/json', 'GZIP'],
  ['deflate', deflateSync(json), undefined, 'deflate'],
  ['brotli', brotliCompressSync(json), undefined, 'br'],
  ["Spring's gzip:charset", gzipSync(windows1252), 'application/json', 'gzip:windows-1252'],
  ['zlib', deflateSync(json), undefined, 'zlib'],
  ['zlib that calls itself gzip', deflateSync(json), undefined, 'gzip'],
  ['two compressions', gzipSync(deflateSync(json)), undefined, 'deflate, gzip'],
])('JSON with %s reads the same as a clean body', async (_name, ...body) => {
  expect(decode(...body)).toEqual({ name: 'Zoë €' });
  expect((await codecs.decodeLarge(message(...body))).payload).toEqual({ name: 'Zoë €' });
});

test.each<[unknown, string | undefined, unknown]>([
  ['123', 'text/plain', '123'],
  ['\ufeffé', 'TEXT/CSV', 'é'],
  [[0xe9], 'text/plain; charset=ISO-8859-1', 'é'],
  ['<a/>', 'application/atom+xml', '<a/>'],
  [[0, 255], 'application/octet-stream', Buffer.from([0, 255])],
  ['{}', 'application/x-protobuf', Buffer.from('{}')],
  ['null', undefined, null],
  ['', undefined, undefined],
  ['', 'text/plain', ''],
  ['', 'application/octet-stream', Buffer.alloc(0)],
])('%j as %s reads as %j', (content, contentType, payload) => {
  expect(decode(content, contentType)).toEqual(payload);
});

test.each<[RegExp, unknown, string?, string?]>([
  [/not valid JSON/, 'not json'],
  [/not valid for encoding utf-8/, windows1252],
  [/not valid for encoding utf-8/, [0xe9], 'text/plain'],
  [/charset "klingon" is not supported/, json, 'text/plain; charset=klingon'],
  [/content encoding "zstd" is not supported/, json, undefined, 'zstd'],
  [/not of the form type\/subtype/, json, 'json'],
  [/incorrect header check/, json, undefined, 'gzip'],
  [/unexpected end of file/, gzipSync(json).subarray(0, 20), undefined, 'gzip'],
])('nothing is silently misread: %s', async (reason, ...body) => {
  await expect(codecs.decodeLarge(message(...body))).rejects.toThrow(reason);
  expect(() => decode(...body)).toThrow(DecodeError);
  expect(() => decode(...body)).toThrow(reason);
});

test('a body that expands past the limit is refused', async () => {
  const small = new Codecs([], { ...DEFAULT_LIMITS, decompressedSize: 1000 });
  const gzipped = (size: number) => ({
    content: gzipSync(Buffer.alloc(size)),
    properties: { contentType: 'a/b', contentEncoding: 'gzip' },
  });
  expect(small.decode(gzipped(1000))).toHaveLength(1000);
  expect(() => small.decode(gzipped(1001))).toThrow(/limits.decompressedSize/);
  await expect(small.decodeLarge(gzipped(1001))).rejects.toThrow(/limits.decompressedSize/);
});

test('a large body expands while the event loop turns, and its size is the expanded one', async () => {
  const large = message(gzipSync(Buffer.alloc(4_000_000)), 'a/b', 'gzip');
  let hasTurned = false;
  setImmediate(() => (hasTurned = true));
  expect([(await codecs.decodeLarge(large)).size, hasTurned]).toEqual([4_000_000, true]);
  expect(await codecs.decodeLarge(large, true)).toEqual({ payload: large.content, size: large.content.length });
});

test.each([
  [true, { contentEncoding: 'gzip:UTF-8' }],
  [true, { headers: { compression: 'application/x-gzip' } }],
  [false, { contentEncoding: 'utf-8', headers: { compression: null } }],
  [false, { contentEncoding: 'zstd' }],
  [false, { contentType: 'json', contentEncoding: 'gzip' }],
  [false, {}],
])('isCompressed is %s for %j', (expected, properties) => {
  expect(codecs.isCompressed(properties)).toBe(expected);
});

test("Celery's compression header is read, and a header of that name with another meaning is not", () => {
  const celery = (content, compression) => decode(content, 'application/json', 'utf-8', { compression });
  expect(celery(deflateSync('[1]'), 'application/x-gzip')).toEqual([1]);
  expect(celery(brotliCompressSync('[1]'), 'application/x-brotli')).toEqual([1]);
  expect(celery('[1]', 'high')).toEqual([1]);
  expect(() => celery('BZh', 'application/x-bz2')).toThrow(/"bzip2" is not supported/);
});

test.each([
  ['{"id":9007199254740993}', { id: '9007199254740993' }],
  ['9007199254740993', '9007199254740993'],
  ['[ -9223372036854775808,\n18446744073709551615]', ['-9223372036854775808', '18446744073709551615']],
  ['[9007199254740991,1700000000000000,100000000000000000000]', [9007199254740991, 1700000000000000, 1e20]],
  ['[0.10000000000000000555,10000000000000001e-16,10000000000000001.5]', [0.1, 1, 1e16 + 2]],
  ['[9007199254740993.0]', ['9007199254740993']],
  ['["\\": 9007199254740993","\\\\",9007199254740993]', ['": 9007199254740993', '\\', '9007199254740993']],
])('an integer that a number would change arrives as text: %s', (text, payload) => {
  expect(decode(text)).toEqual(payload);
});

test('every integer keeps its digits, wherever it stands, and quoting one never mends broken JSON', () => {
  const keepsDigits = (before, integer) => {
    const [first, second] = decode(`[${JSON.stringify(before)},${integer}]`) as unknown[];
    expect([JSON.stringify(first), String(second)]).toEqual([JSON.stringify(before), String(integer)]);
  };
  fc.assert(fc.property(fc.jsonValue(), fc.bigInt(-(2n ** 80n), 2n ** 80n), keepsDigits), { seed: 1, numRuns: 500 });
  const deep = decode(`${'['.repeat(100_000)}9007199254740993${']'.repeat(100_000)}`);
  expect(Array.from({ length: 100_000 }).reduce((list: any) => list[0], deep)).toBe('9007199254740993');
  expect(() => decode('{ 9007199254740993: 1}')).toThrow(/not valid JSON/);
});

test('headers that are nested without end are refused, not walked', () => {
  let headers = {};
  for (let depth = 0; depth < 20_000; depth++) headers = { a: headers };
  expect(() => codecs.decode({ content: Buffer.from('1'), properties: { headers } })).toThrow(/nested too deep/);
});

test("a user's codec serves its type in any case, inside compression, and its failure is a DecodeError", () => {
  const custom = new Codecs([
    {
      contentType: 'Application/X-Hex',
      encode: (text) => Buffer.from(text as string, 'hex'),
      decode: (bytes) => bytes.readUInt16BE().toString(16),
    },
  ]);
  const properties = { contentType: 'application/x-hex; v=1', contentEncoding: 'gzip' };
  expect(custom.decode({ content: custom.encode('cafe', properties), properties })).toBe('cafe');
  expect(() => custom.decode({ content: gzipSync('a'), properties })).toThrow(DecodeError);
});

test('a payload is never written as something that its properties misdescribe', () => {
  expect(() => codecs.encode({ a: 1 }, { contentType: 'text/plain' })).toThrow(/cannot be written as "text\/plain"/);
  expect(() => codecs.encode('é', { contentType: 'text/plain; charset=latin1' })).toThrow(/pass a Buffer/);
  expect(() => codecs.encode(() => 1, {})).toThrow(/type function/);
});

test('every JSON value survives a round trip, compressed or not', () => {
  const roundTrip = (value, contentEncoding) => {
    const properties = { contentEncoding };
    expect(JSON.stringify(codecs.decode({ content: codecs.encode(value, properties), properties }))).toBe(
      JSON.stringify(value),
    );
  };
  fc.assert(
    fc.property(fc.jsonValue({ stringUnit: 'binary' }), fc.constantFrom(undefined, 'gzip', 'deflate'), roundTrip),
    { seed: 1, numRuns: 300 },
  );
});
