// The simulation takes over its process's timers, so it runs in a process of its own.
import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';

export const TIMEOUT = 120_000;

const NODE_FLAGS = ['--min-semi-space-size=32', '--max-semi-space-size=64'];

export function simulate(...args: string[]): Promise<{ failed: boolean; output: string }> {
  const script = fileURLToPath(new URL('run.js', import.meta.url));
  return new Promise((resolve) =>
    execFile(process.execPath, [...NODE_FLAGS, script, ...args], { timeout: TIMEOUT }, (error, stdout, stderr) =>
      resolve({ failed: error !== null, output: stdout + stderr }),
    ),
  );
}
