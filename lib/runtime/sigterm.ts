/** One listener serves every application in the process. */
const stoppers = new Set<(endsProcess: boolean) => Promise<unknown>>();

function endProcess(): void {
  process.kill(process.pid, 'SIGTERM');
  // A container's first process is immune to a signal that it does not handle.
  if (process.pid === 1) process.exit(143);
}

function onSigterm(): void {
  // Ours runs first and has removed itself. Any other listener, such as Nest's shutdown hooks, decides when the process ends.
  const endsProcess = process.listenerCount('SIGTERM') === 0;
  const stopping = Array.from(stoppers, (stop) => stop(endsProcess));
  stoppers.clear();
  if (endsProcess) void Promise.allSettled(stopping).then(endProcess);
}

/** Lets `stop` finish before SIGTERM ends the process, with or without `enableShutdownHooks()`. Returns a function that removes it. */
export function beforeSigterm(stop: (endsProcess: boolean) => Promise<unknown>): () => void {
  if (stoppers.size === 0) process.prependOnceListener('SIGTERM', onSigterm);
  stoppers.add(stop);
  return () => {
    if (stoppers.delete(stop) && stoppers.size === 0) process.off('SIGTERM', onSigterm);
  };
}
