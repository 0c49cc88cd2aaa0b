// Reads streams on a private RabbitMQ 4.3 node, and prints each figure. `--long [count]` replays 5 million messages instead.
import { execFileSync, fork } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { existsSync, mkdirSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { connect } from 'amqplib';
import { startNode } from '../../support/rabbit/node.js';
import { CACHE } from '../workspace.js';

const WORKLOADS = { small: { size: 100, count: 150_000 }, '10kB': { size: 10_000, count: 30_000 } };
const TRIALS = 3;
const peers = join(CACHE, 'streams');

function installPeer() {
  if (existsSync(join(peers, 'node_modules/rabbitmq-stream-js-client'))) return;
  mkdirSync(peers, { recursive: true });
  writeFileSync(
    join(peers, 'package.json'),
    JSON.stringify({ dependencies: { 'rabbitmq-stream-js-client': '1.0.0' } }),
  );
  execFileSync('npm', ['install', '--ignore-scripts', '--no-audit', '--no-fund'], { cwd: peers, stdio: 'inherit' });
}

async function freePort() {
  const server = createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address();
  await once(server.close(), 'close');
  return port;
}

async function fill(stream, { size, count }) {
  const connection = await connect(node.url, { noDelay: true });
  const channel = await connection.createConfirmChannel();
  await channel.assertQueue(stream, { arguments: { 'x-queue-type': 'stream' } });
  const note = 'x'.repeat(size - 27);
  for (let number = 0; number < count; number++) {
    const properties = { persistent: true, contentType: 'application/json', messageId: randomUUID() };
    channel.sendToQueue(stream, Buffer.from(JSON.stringify({ number, note })), properties);
    if (number % 2000 === 0) await channel.waitForConfirms();
  }
  await channel.waitForConfirms();
  await connection.close();
}

function startReader(settings) {
  const all = { contender: 'warren', url: node.url, streamPort, peers, group: randomUUID(), ...settings };
  const child = fork(new URL('reader.js', import.meta.url), [JSON.stringify(all)], { execArgv: ['--expose-gc'] });
  const report = (field) =>
    new Promise((resolve, reject) => {
      child.on('message', (message) => field in message && resolve(message));
      child.once('exit', (code) => code && reject(new Error(`${all.contender} exited with ${code}.`)));
    });
  return { child, report };
}

async function read(settings) {
  const { child, report } = startReader({ warmUp: settings.count / 5, ...settings });
  return report('rate').finally(() => child.kill('SIGKILL'));
}

const median = (numbers) => numbers.toSorted((a, b) => a - b)[numbers.length >> 1];

async function compare(stream, workload) {
  await fill(stream, workload);
  const rates = { warren: [], amqplib: [], streamClient: [] };
  for (let trial = 0; trial < TRIALS; trial++)
    for (const contender in rates)
      rates[contender].push((await read({ contender, stream, count: workload.count })).rate);
  for (const [contender, each] of Object.entries(rates)) {
    const ratio = (median(rates.warren) / median(each)).toFixed(2);
    console.log(
      `${stream}, ${contender}: ${each.map(Math.round).join(', ')} a second; nestjs-warren is ${ratio} times that`,
    );
  }
}

/** The time from the kill of the reader to the first message on the instance that waited in line. */
async function takeOver() {
  const settings = { stream: 'live', group: 'takeover' };
  await fill('live', { size: 100, count: 1 });
  let reader = startReader(settings);
  await reader.report('firstAt');
  const times = [];
  for (let trial = 0; trial < TRIALS; trial++) {
    const next = startReader(settings);
    const first = next.report('firstAt');
    await next.report('isReady');
    await sleep(200);
    const killedAt = Date.now();
    reader.child.kill('SIGKILL');
    await fill('live', { size: 100, count: 1 });
    times.push((await first).firstAt - killedAt);
    reader = next;
  }
  reader.child.kill('SIGKILL');
  console.log(`takeover after a kill: ${times.join(', ')} ms`);
}

async function replay(count) {
  await fill('long', { size: 100, count });
  const { rate, memory } = await read({ stream: 'long', count, samplesMemory: true });
  console.log(`${count} messages at ${Math.round(rate)} a second. MB in use after each tenth: ${memory.join(', ')}`);
}

installPeer();
const streamPort = await freePort();
const node = await startNode({
  version: '4.3',
  plugins: ['rabbitmq_stream'],
  config: [
    `stream.listeners.tcp.1 = 127.0.0.1:${streamPort}`,
    'stream.advertised_host = 127.0.0.1',
    `stream.advertised_port = ${streamPort}`,
  ],
});
try {
  if (process.argv.includes('--long')) await replay(Number(process.argv[3] ?? 5_000_000));
  else {
    for (const [name, workload] of Object.entries(WORKLOADS)) await compare(name, workload);
    await takeOver();
  }
} finally {
  await node.dispose();
}
