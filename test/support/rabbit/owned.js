// Processes and folders that go away with this process, even when it is killed.
import { spawn } from 'node:child_process';
import { mkdtemp } from 'node:fs/promises';

const OUTPUT_KEPT = 8_000;

/** Prefixes a command so that the kernel kills it when this process dies. */
export function tiedToThisProcess(command) {
  return ['setpriv', '--pdeathsig', 'KILL', ...command];
}

export function spawnOwned(command, options) {
  const [file, ...args] = tiedToThisProcess(command);
  // Detached, or Ctrl-C would open the Erlang break menu.
  const child = spawn(file, args, { ...options, detached: true, stdio: ['ignore', 'pipe', 'pipe'] });
  let output = '';
  const record = (text) => (output = (output + text).slice(-OUTPUT_KEPT));
  for (const stream of [child.stdout, child.stderr]) stream.setEncoding('utf8').on('data', record).unref();
  child.on('error', (error) => record(error.message)).unref();
  const exited = exitOf(child);

  return {
    pid: child.pid,
    isRunning: () => child.exitCode === null && child.signalCode === null,
    output: () => output,
    async end(signal) {
      child.ref();
      child.kill(signal);
      await exited;
    },
  };
}

export async function createOwnedFolder(prefix) {
  const path = await mkdtemp(prefix);
  // `read` returns when the pipe from this process closes. The second try outlasts a dying node's last writes.
  const script = 'read -r _; rm -rf "$1" || { sleep 1; rm -rf "$1"; }';
  const remover = spawn('sh', ['-c', script, 'sh', path], { detached: true, stdio: ['pipe', 'ignore', 'ignore'] });
  remover.unref();
  remover.stdin.unref();
  const removed = exitOf(remover);

  return {
    path,
    async remove() {
      remover.ref();
      remover.stdin.destroy();
      await removed;
    },
  };
}

function exitOf(child) {
  return new Promise((resolve) => child.once('exit', resolve).once('error', resolve));
}
