// A record that outlives SIGKILL: the kernel has each entry before `write` returns.
import { closeSync, fstatSync, openSync, readSync, writeSync } from 'node:fs';

export function journalWriter(path) {
  const file = openSync(path, 'a');
  return (event, details) => void writeSync(file, `${JSON.stringify({ event, at: Date.now(), ...details })}\n`);
}

/** Each call returns the entries that are new. Half a line is left for the next call. */
export function journalReader(path) {
  let position = 0;
  return () => {
    const file = openSync(path, 'a+');
    const bytes = Buffer.alloc(fstatSync(file).size - position);
    readSync(file, bytes, { position });
    closeSync(file);
    const length = bytes.lastIndexOf('\n') + 1;
    position += length;
    const lines = bytes.toString('utf8', 0, length).split('\n').slice(0, -1);
    return lines.map((line) => JSON.parse(line));
  };
}
