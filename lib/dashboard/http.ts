// The dashboard's use of HTTP, on Node's own request and response.
import type { IncomingHttpHeaders, IncomingMessage, ServerResponse } from 'node:http';
import { clearTimeout, setTimeout } from '../util/real-time.js';
import { DASHBOARD } from '../util/tuning/admin.js';
import type { Line, Progress } from './api.js';

const POLICY = [
  "default-src 'none'",
  "script-src 'self'",
  "style-src 'self'",
  "img-src 'self'",
  'font-src data:',
  "connect-src 'self'",
  "base-uri 'none'",
  "form-action 'none'",
  "frame-ancestors 'none'",
  "require-trusted-types-for 'script'",
];

const HEADERS = {
  'content-security-policy': POLICY.join('; '),
  'x-content-type-options': 'nosniff',
  'referrer-policy': 'same-origin',
  'cross-origin-resource-policy': 'same-origin',
  // A proxy or a compression middleware would otherwise hold the lines of progress back.
  'cache-control': 'no-store, no-transform',
  'x-accel-buffering': 'no',
};

const LINES = 'application/x-ndjson; charset=utf-8';

/** A refusal whose message is meant for the person at the page. */
export class HttpError extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

export function send(response: ServerResponse, status: number, type: string, body: string | Buffer, more = {}): void {
  response.writeHead(status, { ...HEADERS, 'content-type': type, ...more }).end(body);
}

const lineOf = (line: Line<unknown>): string => `${JSON.stringify(line)}\n`;

/**
 * Answers with the outcome of `work`. Slow work reports its progress in the same response, so that no later request has
 * to reach this instance. It resolves once the answer has begun, so that an interceptor's timeout cannot cut it off.
 */
export function answer(
  response: ServerResponse,
  work: Promise<unknown>,
  progress: () => Progress | undefined,
  explain: (error: unknown) => HttpError,
): Promise<void> {
  return new Promise((begun) => {
    let hasBegun = false;
    const write = (status: number, line: string): void => {
      if (!hasBegun && !response.headersSent) response.writeHead(status, { ...HEADERS, 'content-type': LINES });
      hasBegun = true;
      if (!response.writableEnded) response.write(line);
      begun();
    };
    const report = (): void => {
      const now = progress();
      if (now) write(200, lineOf({ progress: now }));
      timer = setTimeout(report, DASHBOARD.progressEvery);
    };
    let timer = setTimeout(report, DASHBOARD.progressEvery);
    void work
      .then((result) => write(200, lineOf({ result })))
      .catch((error: unknown) => {
        const { status, message } = explain(error);
        write(status, lineOf({ error: message }));
      })
      .finally(() => {
        clearTimeout(timer);
        response.end();
      });
  });
}

/**
 * Another site's form or image cannot set the header. Its script can, where the application's CORS allows that, and
 * then the browser's own headers give it away. Nothing here needs a secret, so instances need share none.
 */
export function requireSameOrigin({ origin, host, 'sec-fetch-site': site, ...others }: IncomingHttpHeaders): void {
  if (others['x-warren-dashboard'] === undefined || (site !== undefined && site !== 'same-origin'))
    throw new HttpError(403, "Only the dashboard's own page may make this request.");
  // Browsers send Sec-Fetch-Site only over HTTPS and to loopback.
  if (site === undefined && origin !== undefined && !(URL.canParse(origin) && new URL(origin).host === host))
    throw new HttpError(403, 'The Origin header differs from Host. Behind a proxy, use HTTPS or pass Host on.');
}

/** The page sends JSON as plain text, which Fastify has read by now, and Express as a rule has not. */
export async function readJson(request: IncomingMessage, parsed: unknown): Promise<unknown> {
  const chunks: Buffer[] = [];
  let size = 0;
  if (!request.readableEnded && typeof parsed !== 'string') {
    for await (const chunk of request.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>) {
      if ((size += chunk.length) > DASHBOARD.maxRequestBytes) throw new HttpError(413, 'The request is too large.');
      chunks.push(chunk);
    }
  }
  const body = size > 0 ? Buffer.concat(chunks) : parsed;
  try {
    return typeof body === 'string' || Buffer.isBuffer(body) ? JSON.parse(body.toString()) : body;
  } catch {
    throw new HttpError(400, 'The request is not JSON.');
  }
}
