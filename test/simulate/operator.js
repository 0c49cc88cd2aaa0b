// A person who browses the dead letters during the trouble, and replays them once their cause is mended.
import { timeToFinish } from './deadlines.js';
import { ms, QUEUE } from './scenario.js';
import { time } from './virtual-time.js';

const DEAD_LETTER_QUEUE = `${QUEUE}.dlq`;
const MOST_BROWSES = 30;
/** Makes a replay take time, so that a kill can interrupt it. */
const CONFIRM_DELAY = 50;

/** Each gives selections that together choose every dead letter once. */
const SELECTIONS = {
  all: () => [{}],
  ids: async (deadLetters) => {
    const ids = (await deadLetters.peek(Infinity)).map(({ id }) => id);
    return [{ ids: ids.slice(1) }, { ids: ids.slice(0, 1) }];
  },
  group: async (deadLetters) => (await deadLetters.summary()).groups.map(({ id }) => ({ group: id })),
  filter: () => [true, false].map((isWanted) => ({ filter: ({ payload }) => (payload.key === 'k0') === isWanted })),
  limit: async (deadLetters) => [{ limit: 1 }, { limit: await deadLetters.count() }],
};

const runningInstance = ({ fleet }) => fleet.slots.find(({ state }) => state === 'running');

/** The other checks then show whether browsing has lost or changed anything. */
export async function browse(world) {
  const { browsesEvery } = world.scenario.operator ?? {};
  for (let done = 0; browsesEvery && done < MOST_BROWSES; done++) {
    await time.sleep(ms(browsesEvery));
    if (world.calm) return;
    const deadLetters = runningInstance(world)?.deadLetters;
    // Trouble may fail the call, and the person then tries again.
    await (done % 2 === 0 ? deadLetters?.peek(3) : deadLetters?.summary())?.catch((error) =>
      world.history.note(`browsing fails: ${error.message}`),
    );
  }
}

async function replay({ deadLetters }, { replays, transform }) {
  const mend = transform ? ({ payload }) => ({ ...payload, isMended: true }) : undefined;
  for (const selection of await SELECTIONS[replays](deadLetters))
    await deadLetters.replay({ ...selection, transform: mend });
}

async function killDuringReplay(world, operator) {
  const instance = runningInstance(world);
  world.confirmDelays.push(CONFIRM_DELAY);
  const killed = time.sleep(ms(operator.killsAfter)).then(() => instance.die('kill'));
  await Promise.race([
    replay(instance, operator).catch((error) => instance.state === 'dead' || Promise.reject(error)),
    killed,
  ]);
  await killed;
  world.confirmDelays.pop();
  while (!runningInstance(world)) await time.sleep(100);
}

/** Runs after the scenario has been judged, and reports a fault by aborting it. */
export async function replayDeadLetters(world) {
  const { scenario, broker, fleet, history } = world;
  const { operator } = { ...scenario, ...scenario.sabotage };
  const idsInQueue = () => broker.messages(DEAD_LETTER_QUEUE).map(({ properties }) => properties.messageId);
  const letters = broker.queues().includes(DEAD_LETTER_QUEUE) ? idsInQueue() : [];
  if (letters.length === 0) return;

  const arrivals = [];
  world.handle = (_world, instance, payload, context) => {
    for (const { id, isMended } of [payload].flat()) {
      history.note(`${instance.name} handles ${id}${isMended ? ', mended' : ''}`);
      if (isMended || !scenario.operator.transform) arrivals.push(id);
    }
    if (scenario.consumer?.ack === 'manual') context.ack();
  };
  history.note('The cause is mended, and the dead letters are replayed.');
  await fleet.scale(scenario.instances ?? 1);
  try {
    if (operator.killsAfter) await killDuringReplay(world, operator);
    await replay(runningInstance(world), operator);
  } catch (error) {
    return history.abort('not-replayed', `The replay failed: ${error.message}`);
  }

  const missing = () => letters.filter((id) => !arrivals.includes(id));
  const deadline =
    time.now +
    timeToFinish(
      scenario,
      [...letters, ...world.leftInQueue].map(() => ({})),
    );
  for (let pause = 100; missing().length > 0 && time.now < deadline; pause *= 2) await time.sleep(pause);
  await fleet.deploy();
  await fleet.scale(0);

  const mayLose = operator.killsAfter && scenario.consumer?.ack === 'on-delivery';
  const left = [...(mayLose ? [] : missing()), ...idsInQueue()];
  if (left.length > 0)
    return history.abort('not-replayed', `${left.join(', ')}: not handled as replayed, or still a dead letter.`);

  // Only a mended payload tells a replay from a copy that was still in the queue.
  if (!operator.transform || operator.killsAfter) return;
  const timesIn = (ids, id) => ids.filter((each) => each === id).length;
  const twice = letters.find((id) => timesIn(arrivals, id) > timesIn(letters, id));
  if (twice)
    history.abort('replayed-twice', `${twice} was handled more often than it was dead-lettered, with no kill.`);
}
