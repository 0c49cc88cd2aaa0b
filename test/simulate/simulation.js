// Runs one scenario in virtual time, and returns what the checks find.
import { randomStringGenerator } from '@nestjs/common/utils/random-string-generator.util.js';
import { MemoryBroker } from 'nestjs-warren/testing';
import { judge } from './checks/index.js';
import { timeForGoodMessages, timeToFinish } from './deadlines.js';
import { EVENTS, publish } from './events.js';
import { Fleet } from './fleet.js';
import { handle } from './handler.js';
import { History } from './history.js';
import { browse, replayDeadLetters } from './operator.js';
import { looksLikeOutage, ms, QUEUE } from './scenario.js';
import { waitForTicks } from './schedules.js';
import { BusyLoopError, time } from './virtual-time.js';

class World {
  history;
  fleet = new Fleet(this);
  /** What the application's method does. It is replaced before dead letters are replayed. */
  handle = handle;
  /** Set while the provider is down. */
  outage;
  /** How many events of each kind are under way. */
  ongoing = {};
  /** The events in which the broker takes no publishes. */
  brokerTrouble = { begun: 0, current: 0 };
  confirmDelays = [];
  unpublished = [];
  /** When the last event was over, and what was unfinished then. */
  calm;
  /** What was unfinished at the deadline. */
  overdue = [];
  /** The ids in the queue after all instances have shut down. */
  leftInQueue = [];

  constructor(scenario, print) {
    this.scenario = scenario;
    this.broker = new MemoryBroker({ version: scenario.broker, history: 0 });
    this.history = new History(this, print);
  }
}

async function playEvents(world) {
  const troubles = [];
  for (const { after, ...event } of world.scenario.events) {
    await time.sleep(ms(after));
    world.history.note(`EVENT ${JSON.stringify(event)}`);
    const spell = { event, from: time.now, to: Infinity };
    world.history.spells.push(spell);
    const trouble = Promise.resolve(EVENTS[event.do](world, event)).then(() => (spell.to = time.now));
    troubles.push(trouble.catch((error) => world.history.abort('exception', error.stack)));
  }
  await Promise.all(troubles);
}

/** A breaker can tell bad messages from an outage only while good ones arrive, at every instance. */
async function supplyGoodMessages(world) {
  const { scenario, history } = world;
  const count = 2 * Math.max(scenario.queue?.partitions ?? 1, world.fleet.slots.length);
  const pause = Math.max(ms(scenario.consumer.breaker.coolDown), timeForGoodMessages(scenario, count));
  const isSupplied = ({ key }) => key?.startsWith('new');
  // A crash can lose the ack of a dead-lettered message, which then fails again.
  const isBadOneBack = () => history.calls.at(-1)?.messages.some((each) => each.deadLetter && looksLikeOutage(each));
  while (world.overdue.length === 0 && !history.unfinished().every(isSupplied)) {
    const unfinished = history.unfinished();
    // Late polls slow a rate limit down, and the supply must not outrun it.
    if ((unfinished.some(looksLikeOutage) || isBadOneBack()) && unfinished.filter(isSupplied).length <= count) {
      history.note(`${count} good messages arrive`);
      await publish(
        world,
        Array.from({ length: count }, (_, index) => `new${history.messages.size + index}`),
      );
    }
    await time.sleep(pause);
  }
}

async function waitUntilFinished(world) {
  const { scenario, history } = world;
  world.calm = { since: time.now, unfinished: history.unfinished() };
  history.note('The trouble is over.');
  if (scenario.consumer?.breaker) void supplyGoodMessages(world);
  const laterMessages = (known) => [...history.messages.values()].slice(known);
  const known = history.messages.size;
  const deadline = time.now + timeToFinish(scenario, world.calm.unfinished);
  const isBusy = () => history.unfinished().length > 0 || history.isRunning;
  // The good messages take time too. They stop at the first deadline, so the second cannot move for ever.
  for (let last = deadline; isBusy() && time.now < last;) {
    await time.sleep(Math.max(100, Math.min((time.now - world.calm.since) / 2, last - time.now)));
    if (time.now >= deadline && last === deadline) last += timeForGoodMessages(scenario, laterMessages(known).length);
  }
  world.overdue = history.unfinished();
}

async function play(world) {
  await world.fleet.scale(world.scenario.instances ?? 1);
  void browse(world);
  await playEvents(world);
  await waitUntilFinished(world);
  await waitForTicks(world);
  await world.fleet.scale(0);
  world.leftInQueue = world.broker.messages(QUEUE).map(({ properties }) => properties.messageId);
}

function runUntilAborted(work, history) {
  return time.run(Promise.race([work, history.aborted])).catch((error) => {
    if (!(error instanceof BusyLoopError)) throw error;
    history.abort('busy-loop', error.message);
  });
}

/** Resolves to a list of `{ check, text }`, which is empty if all is well. `print` gets the lines of the trace. */
export async function simulate(scenario, print) {
  time.reset();
  time.renewBuffer(randomStringGenerator);
  const world = new World(scenario, print);
  const { history, fleet } = world;
  const onException = (error) => history.abort('exception', error?.stack ?? String(error));
  process.on('uncaughtException', onException);
  try {
    await runUntilAborted(play(world), history);
    history.readDeadLetters();
    const violations = judge(world);
    if (violations.length === 0 && scenario.operator) {
      await runUntilAborted(replayDeadLetters(world), history);
      if (history.abortedBy) violations.push(history.abortedBy);
    }
    history.stopTracing();
    await time.run(Promise.race([fleet.discard(), time.sleep(ms('2m'))]));
    return violations;
  } finally {
    process.off('uncaughtException', onException);
  }
}
