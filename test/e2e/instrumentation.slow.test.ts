// The built package under Sentry's and OpenTelemetry's instrumentation, which report to a stand-in on loopback.
import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { buffer } from 'node:stream/consumers';
import { promisify } from 'node:util';
import { gunzipSync } from 'node:zlib';
import { expect, test } from '@jest/globals';

const TIMEOUT = 120_000;

/** Runs the application, checks what it did, and resolves to the JSON lines that the collector got. */
async function reportsOf(script: string, ...args: string[]) {
  const reports: any[] = [];
  const collector = createServer(async (request, response) => {
    const body = await buffer(request);
    const text = String(request.headers['content-encoding'] === 'gzip' ? gunzipSync(body) : body);
    reports.push(...text.split('\n').flatMap((line) => (line ? JSON.parse(line) : [])));
    response.end('{}');
  });
  await once(collector.listen(0, '127.0.0.1'), 'listening');
  try {
    const address = `127.0.0.1:${(collector.address() as AddressInfo).port}`;
    // An empty environment, so that no proxy, DSN or endpoint of the machine applies.
    const { stdout } = await promisify(execFile)(
      process.execPath,
      [`test/e2e/instrumented/${script}.js`, address, ...args],
      { env: {}, timeout: TIMEOUT - 10_000 },
    );
    expect(JSON.parse(stdout)).toEqual({ handled: ['first'], deadLetters: ['no user'] });
    return reports;
  } finally {
    collector.close();
  }
}

const errorsIn = (reports) =>
  reports.filter(({ exception }) => exception).map(({ exception, user }) => [exception.values[0].value, user?.id]);

test(
  "Sentry reports a handler's error, and with the manual's middleware, without the user of an earlier message",
  async () => {
    const [middleware] = /middleware: .*withIsolationScope.*\]/.exec(readFileSync('docs/production.md', 'utf8'))!;
    expect(readFileSync('test/e2e/instrumented/sentry.js', 'utf8')).toContain(middleware);

    const [shared, isolated] = await Promise.all([reportsOf('sentry'), reportsOf('sentry', 'isolated')]);

    expect(errorsIn(shared)).toEqual([['no user', 'first']]);
    expect(errorsIn(isolated)).toEqual([['no user', undefined]]);
    // Its instrumentation of Nest was on.
    expect(JSON.stringify(isolated)).toContain('auto.http.nestjs');
  },
  TIMEOUT,
);

test(
  "OpenTelemetry's trace runs from Nest's HTTP handler to the message's handler",
  async () => {
    const spans = (await reportsOf('opentelemetry'))
      .flatMap(({ resourceSpans }) => resourceSpans)
      .flatMap(({ scopeSpans }) => scopeSpans)
      .flatMap((scope) => scope.spans);
    const pathOf = ({ name, parentSpanId }) =>
      parentSpanId ? `${pathOf(spans.find(({ spanId }) => spanId === parentSpanId))} > ${name}` : name;

    expect(spans.filter(({ name }) => name === 'process orders').map(pathOf)).toEqual(
      Array(2).fill('Orders.place > place > publish orders > process orders'),
    );
  },
  TIMEOUT,
);
