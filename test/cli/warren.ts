// The command, in this process for speed or as a process of its own.
import 'reflect-metadata';
import { PassThrough, Readable, Writable } from 'node:stream';
import { run } from '../../lib/cli/run.js';
import { runProcess } from '../package/processes.js';

function recorder(isTTY = false, onWrite = (_text: string) => {}) {
  const stream = Object.assign(
    new Writable({
      write(chunk, _encoding, done) {
        stream.text += chunk;
        onWrite(String(chunk));
        done();
      },
    }),
    { text: '', isTTY },
  );
  return stream;
}

interface Setting {
  url?: string;
  input?: string | Buffer;
  /** Makes it a terminal, where this gives the answer to a question. `undefined` ends the input. */
  answer?: () => Promise<string | undefined> | string | undefined;
}

export async function warren(argv: string[], { url, input = '', answer }: Setting = {}) {
  const keyboard = Object.assign(new PassThrough(), { isTTY: true });
  const stdout = recorder();
  const stderr = recorder(Boolean(answer), async (text) => text.includes('[y/N]') && keyboard.end(await answer!()));
  const stdin = answer ? keyboard : Readable.from([Buffer.from(input)]);
  const code = await run(argv, { stdin, stdout, stderr, env: { AMQP_URL: url } });
  return { code, stdout: stdout.text, stderr: stderr.text };
}

export function warrenProcess(argv: string[], env = {}) {
  return runProcess(process.execPath, ['dist/esm/cli/warren.js', ...argv], { env });
}

/** Any control character but the line feed, and what reorders text. */
export const UNSAFE = /(?!\n)[\p{Cc}\u202e]/u;
export const HOSTILE = '\x1b[2J\x9b31m\u202e\r\nforged';
