import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { MEMORY_WATERMARK } from './node-files.js';
import { tiedToThisProcess } from './owned.js';
import { inSandbox, SCRIPTS } from './sandbox.js';

const TIMEOUT_MS = 90_000;

/** Runs rabbitmqctl against a node or its descriptor, and resolves to what it printed. */
export async function ctl(node, ...args) {
  const { command, options } = inSandbox(node.sandbox, [`${SCRIPTS}/rabbitmqctl`, '-q', '-n', node.name, ...args]);
  const [file, ...rest] = tiedToThisProcess(command);
  const { stdout } = await promisify(execFile)(file, rest, { ...options, timeout: TIMEOUT_MS, killSignal: 'SIGKILL' });
  return stdout;
}

/** The alarm blocks every publisher of the node, in all virtual hosts: raise it on a private node. */
export async function setMemoryAlarm(node, on) {
  await ctl(node, 'set_vm_memory_high_watermark', ...(on ? ['absolute', '1'] : [String(MEMORY_WATERMARK)]));
}
