#!/usr/bin/env node
import { Writable } from 'node:stream';
import { finished } from 'node:stream/promises';
import { ignore } from '../util/waiting.js';
import { run } from './run.js';

// Standard output holds the result alone, whatever an application prints while it is being loaded.
const write = process.stdout.write.bind(process.stdout);
process.stdout.write = process.stderr.write.bind(process.stderr);
const stdout = Object.assign(new Writable({ write: (chunk: Buffer, _encoding, done) => void write(chunk, done) }), {
  isTTY: process.stdout.isTTY,
}).on('error', ignore);

let outputError: NodeJS.ErrnoException | undefined;
process.stdout.on('error', (error: Error) => (outputError ??= error));
process.stderr.on('error', ignore);

let code = await run(process.argv.slice(2), { stdin: process.stdin, stdout, stderr: process.stderr, env: process.env });
await finished(stdout.end()).catch((error: Error) => (outputError ??= error));

// A closed pipe, as after `head`, is not a failure. A full disk is.
if (outputError && outputError.code !== 'EPIPE') {
  process.stderr.write(`warren: The output was not written: ${outputError.message}\n`);
  code ||= 1;
}
// A loaded application may hold timers and sockets, and its shutdown hooks must not run.
process.stderr.write('', () => process.exit(code));
