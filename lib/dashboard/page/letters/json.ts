// JSON is indented as text. Parsing it would round large numbers, and would fail on a body that has been cut.
const TOKEN = /"(?:[^"\\]|\\.)*"?|[{[]\s*[}\]]|[{}[\],:]|[^\s"{}[\],:]+/gs;
/** Deeper levels are not indented further, so that the result grows no faster than the text. */
const DEEPEST = 12;

export function indent(json: string): string {
  let depth = 0;
  const lineBreak = (): string => `\n${'  '.repeat(Math.min(Math.max(depth, 0), DEEPEST))}`;
  const parts = (json.match(TOKEN) ?? []).map((token) => {
    if (token === '{' || token === '[') depth++;
    else if (token === '}' || token === ']') {
      depth--;
      return lineBreak() + token;
    } else if (token !== ',') return token === ':' ? ': ' : token;
    return token + lineBreak();
  });
  return parts.join('');
}

/** Splits indented JSON into pieces, each with the class that colours it. */
export function colour(json: string): [text: string, kind?: string][] {
  return Array.from(
    json.matchAll(/("(?:[^"\\]|\\.)*"?)(?=(:)?)|([\w.+-]+)|[^"\w.+-]+/gs),
    ([text, string, colon, word]) => [text, string ? (colon ? 'key' : 'string') : word && 'literal'],
  );
}
