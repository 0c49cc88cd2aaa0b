import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';

export const ROOT = fileURLToPath(new URL('../..', import.meta.url));

/** A user's shell has neither the test runner's variables nor those of the npm script around it. */
function userEnvironment() {
  const isOurs =
    /^(NODE_ENV|NODE_OPTIONS|AMQP_.*|JEST_.*|FORCE_COLOR|npm_(package|lifecycle)_.*|npm_config_local_prefix)$/;
  return { ...Object.fromEntries(Object.entries(process.env).filter(([name]) => !isOurs.test(name))), NO_COLOR: '1' };
}

export function startProcess(command: string, args: string[], { cwd = ROOT, env = {}, timeout = 25_000 } = {}) {
  const child = spawn(command, args, {
    cwd,
    env: { ...userEnvironment(), ...env },
    stdio: ['ignore', 'pipe', 'pipe'],
    timeout,
    killSignal: 'SIGKILL',
  });
  const output = { stdout: '', stderr: '' };
  child.stdout.setEncoding('utf8').on('data', (text) => (output.stdout += text));
  child.stderr.setEncoding('utf8').on('data', (text) => (output.stderr += text));
  const ended = once(child, 'close').then(([code, signal]) => ({ code: code ?? signal, ...output }));
  return { child, output, ended };
}

export const runProcess = (...args: Parameters<typeof startProcess>) => startProcess(...args).ended;

/** Resolves to what it printed, or fails with it. */
export async function mustRun(...args: Parameters<typeof startProcess>) {
  const { code, stdout, stderr } = await runProcess(...args);
  if (code !== 0) throw new Error(`${args[0]} ${args[1].join(' ')} ended with ${code}:\n${stdout}\n${stderr}`);
  return { stdout, stderr };
}
