// The parent's side of an application that runs in a process of its own. The other side is app.js.
import { spawn } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { tiedToThisProcess } from '../../support/rabbit/owned.js';

/** `settings.journal` is the path of the file that the child writes its entries to. */
export function startChild(script, settings) {
  const command = [process.execPath, '--expose-gc', fileURLToPath(script), JSON.stringify(settings)];
  const [file, ...args] = tiedToThisProcess(command);
  const child = spawn(file, args, { stdio: ['ignore', 'ignore', 'pipe', 'ipc'] });
  const waiting = new Map();
  let questions = 0;
  let stderr = '';
  child.stderr.setEncoding('utf8').on('data', (text) => (stderr += text));
  child.on('message', ({ id, answer }) => waiting.get(id)(answer));
  const exited = new Promise((resolve) => child.once('close', (code, signal) => resolve({ code, signal, stderr })));

  return {
    exited,
    /** Calls a function that the child gave to `answer`. Rejects if the child ends first. */
    ask(question, ...args) {
      return new Promise((resolve, reject) => {
        waiting.set(++questions, resolve);
        child.send({ id: questions, question, args }, () => {});
        exited.then((end) => reject(new Error(`Asked for ${question}, the child ended: ${JSON.stringify(end)}`)));
      });
    },
    signal(name) {
      child.kill(name);
      return exited;
    },
  };
}
