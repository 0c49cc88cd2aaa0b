import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { Session } from 'node:inspector';
import { setTimeout as sleep } from 'node:timers/promises';

const MB = 1e6;

function startProfile(path) {
  const session = new Session();
  session.connect();
  session.post('Profiler.enable');
  session.post('Profiler.setSamplingInterval', { interval: 200 });
  session.post('Profiler.start');
  return () => session.post('Profiler.stop', (_error, { profile }) => writeFileSync(path, JSON.stringify(profile)));
}

/** Starts the measured phase. The function that it returns ends it, given how many messages it covered. */
export function startPhase({ profile }) {
  const stopProfile = profile && startProfile(profile);
  const cpu = process.cpuUsage();
  const start = performance.now();
  return (count) => {
    const seconds = (performance.now() - start) / 1000;
    const { user, system } = process.cpuUsage(cpu);
    stopProfile?.();
    // Not resourceUsage(): its peak is inherited from the parent process.
    const peak = (/VmHWM:\s*(\d+)/.exec(readFileSync('/proc/self/status', 'utf8'))[1] * 1024) / MB;
    return { count, rate: count / seconds, cpu: (user + system) / count, peak };
  };
}

/** Resolves when the parent gives this process the machine again. */
async function nextTurn() {
  process.send('waiting');
  await once(process, 'message');
}

/**
 * Measures `job.turns` phases, between which the other contenders have theirs: the machine's speed drifts by more than
 * they differ. `measure` runs one. The rate is that of the median phase, since a disk stall would swamp a mean.
 */
export async function inTurns({ turns = 1 }, measure) {
  const phases = [];
  for (await nextTurn(); phases.length < turns; await nextTurn()) phases.push(await measure());
  const sum = (valueOf) => phases.reduce((total, phase) => total + valueOf(phase), 0);
  const count = sum((phase) => phase.count);
  const middle = phases.toSorted((a, b) => a.rate - b.rate)[turns >> 1];
  return { ...middle, count, cpu: sum((phase) => phase.cpu * phase.count) / count, peak: phases.at(-1).peak };
}

export function percentiles(values) {
  const sorted = Float64Array.from(values).sort();
  const at = (share) => sorted[Math.ceil(share * sorted.length) - 1];
  return { p50: at(0.5), p99: at(0.99) };
}

/** Keeps `inFlight` calls of `send(id)` under way, until `count` are made or `limit` ms pass. Returns their times. */
export async function closedLoop({ first = 0, count, inFlight, limit = Infinity }, send) {
  const times = new Float64Array(count);
  const end = performance.now() + limit;
  let made = 0;
  const lane = async () => {
    for (let now = performance.now(); made < count && now < end;) {
      const index = made++;
      const start = now;
      await send(first + index);
      now = performance.now();
      times[index] = now - start;
    }
  };
  await Promise.all(Array.from({ length: inFlight }, lane));
  return times.subarray(0, made);
}

/** Calls `send(id)` at a steady rate, however long each takes. */
export async function openLoop({ first = 0, count, perSecond }, send) {
  const sent = [];
  const start = performance.now();
  while (sent.length < count) {
    const due = Math.min(count, ((performance.now() - start) * perSecond) / 1000);
    while (sent.length < due) sent.push(send(first + sent.length));
    await sleep(1);
  }
  await Promise.all(sent);
}

/** Samples live memory, after a full collection, at every tenth of `count` ticks. */
export class HeapWatch {
  #samples = [];
  #ticks = 0;
  #step;

  constructor(count) {
    this.#step = Math.floor(count / 10);
  }

  tick() {
    if (++this.#ticks % this.#step !== 0) return;
    globalThis.gc();
    const { heapUsed, arrayBuffers } = process.memoryUsage();
    this.#samples.push((heapUsed + arrayBuffers) / MB);
  }

  get halves() {
    return { firstHalf: Math.max(...this.#samples.slice(0, 5)), secondHalf: Math.max(...this.#samples.slice(5)) };
  }
}
