import { fork } from 'node:child_process';
import { once } from 'node:events';
import { CONTENDERS } from './workloads.js';

/** A lost message shows as a trial that never ends. */
const PATIENCE = 300_000;

let trials = 0;

function spawnContender(entryOf, name, scenario) {
  const child = fork(entryOf(CONTENDERS[name]), [CONTENDERS[name].module, scenario], { execArgv: ['--expose-gc'] });
  const closed = once(child, 'close');
  const nextMessage = () =>
    Promise.race([
      once(child, 'message').then(([message]) => message),
      closed.then(([code, signal]) => {
        throw new Error(signal ? `It was ended by ${signal}, crashed or out of time.` : `It exited with code ${code}.`);
      }),
    ]);
  return {
    name,
    loaded: nextMessage(),
    /** Resolves to its result, or to nothing if it waits for another turn. */
    async run(job) {
      const timer = setTimeout(() => child.kill(), PATIENCE);
      child.send(job);
      const result = await nextMessage().finally(() => clearTimeout(timer));
      if (result === 'waiting') return undefined;
      await closed;
      return result;
    },
  };
}

/** A row of a balanced Latin square (0, 1, -1, 2, -2…), so that none always follows the same other. */
const orderOf = (contenders, round) =>
  contenders.map((_, index) => contenders.at((round + (index % 2 ? index + 1 : -index) / 2) % contenders.length));

/** Runs each contender `repetitions` times, in turns. Returns `{ samples, error? }` for each. */
export async function runWorkload({ stage, entryOf, workload, contenders, repetitions, profileOf }) {
  const outcomes = Object.fromEntries(contenders.map((name) => [name, { samples: [] }]));
  for (let round = 0; round < repetitions; round++) {
    const order = orderOf(contenders, round);
    // A round's processes load side by side, then sit idle until their turn.
    const children = order
      .filter((name) => !outcomes[name].error)
      .map((name) => spawnContender(entryOf, name, workload.scenario));
    await Promise.all(children.map(({ loaded }) => loaded));

    const running = [];
    for (const [index, { name, run }] of children.entries()) {
      const place = await stage.placeOf(workload.turns ? index : 0);
      const namespace = workload.scenario === 'lateness' ? `trial${trials++}` : undefined;
      const job = { ...workload, ...CONTENDERS[name], url: place.url, namespace, profile: profileOf?.(name, round) };
      const takeTurn = async () => {
        try {
          const result = await run(job);
          if (!result) return void running.push(takeTurn);
          await place.check(job, result);
          outcomes[name].samples.push(result);
        } catch (error) {
          outcomes[name] = { samples: [], error: error.message };
        }
      };
      await place.set(job);
      await takeTurn();
    }
    while (running.length > 0) for (const takeTurn of running.splice(0).reverse()) await takeTurn();
  }
  return outcomes;
}
