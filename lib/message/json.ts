import { DecodeError, messageOf } from '../util/errors.js';

/** Enough to tell numbers from the digits in strings: an escape, a quote, or a whole number token. */
const TOKEN = /\\.|"|-?\d[\d.eE+-]*/g;
/** Java's `BigDecimal` may write a whole number with zeros after a point. */
const LONG_INTEGER = /^-?\d{16,}(?=(\.0+)?$)/;

const isInexact = (integer: string): boolean => String(Number(integer)) !== integer;
const isSuspect = (value: unknown): boolean =>
  typeof value === 'number' ? Math.abs(value) > Number.MAX_SAFE_INTEGER : typeof value === 'object';

/**
 * Walking the value is cheaper than searching the text. It does not recurse, because deeply nested JSON would overflow
 * the call stack.
 */
function holdsUnsafeNumber(root: unknown): boolean {
  const waiting = isSuspect(root) ? [root] : [];
  while (waiting.length > 0) {
    const value = waiting.pop();
    if (typeof value !== 'object') return true;
    if (Array.isArray(value)) {
      for (const item of value) if (isSuspect(item)) waiting.push(item);
    } else {
      for (const key in value) {
        const item = (value as Record<string, unknown>)[key];
        if (isSuspect(item)) waiting.push(item);
      }
    }
  }
  return false;
}

function quoteInexactIntegers(json: string): string {
  let isInString = false;
  return json.replace(TOKEN, (token) => {
    if (token === '"') isInString = !isInString;
    const integer = isInString ? undefined : LONG_INTEGER.exec(token)?.[0];
    return integer !== undefined && isInexact(integer) ? `"${integer}"` : token;
  });
}

/** `JSON.parse`, except that an integer which a number would change becomes its decimal text. */
export function parseJson(text: string): unknown {
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch (error) {
    // V8's own message quotes the body, which must not reach a log.
    const position = / at position \d+(?=$| \()/.exec(messageOf(error))?.[0] ?? '';
    throw new DecodeError(`The body is not valid JSON${position}. Other bodies need a content type, or raw: true.`);
  }
  if (!holdsUnsafeNumber(value)) return value;
  // Node 20 shows a reviver no source text.
  const exact = quoteInexactIntegers(text);
  return exact === text ? value : JSON.parse(exact);
}
