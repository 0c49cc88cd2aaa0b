// What a scenario can do to the application. Each function resolves when its trouble is over.
import { EXCHANGE, ms } from './scenario.js';
import { time } from './virtual-time.js';

async function repeat({ times = 1, every }, action) {
  for (let done = 0; done < times; done++) {
    if (done > 0) await time.sleep(ms(every));
    await action();
  }
}

/** Trouble of one kind may overlap. It begins with the first event, and ends with the last. */
async function during(world, event, begin, end) {
  const count = (change) => (world.ongoing[event.do] = (world.ongoing[event.do] ?? 0) + change);
  if (count(1) === 1) begin();
  await time.sleep(ms(event.for));
  if (count(-1) > 0) return;
  world.history.note(`${event.do} is over`);
  end();
}

async function brokerTrouble(world, event, begin, end) {
  world.brokerTrouble.begun++;
  world.brokerTrouble.current++;
  await during(world, event, begin, end);
  if (--world.brokerTrouble.current === 0) await publishWaiting(world);
}

/** The producer keeps its messages, in order, while the broker takes none. */
export function publish(world, keys, traits) {
  world.unpublished.push(...keys.map((key) => ({ key, ...traits })));
  return world.brokerTrouble.current === 0 ? publishWaiting(world) : undefined;
}

function publishWaiting({ broker, history, unpublished }) {
  return Promise.all(
    unpublished.splice(0).map((message) => {
      const { id, key } = history.addMessage(message);
      return broker.publish('job', { id, key }, { exchange: EXCHANGE, messageId: id, partitionKey: key });
    }),
  );
}

export const EVENTS = {
  publish: (world, { count = 1, keys = 1, fault, takes }) =>
    publish(
      world,
      Array.from({ length: count }, (_, index) => `k${index % keys}`),
      { fault, takes },
    ),

  deploy: ({ fleet }, event) => repeat(event, () => fleet.deploy(event.stopsFirst)),

  scale: ({ fleet }, { to }) => fleet.scale(to),

  kill: ({ fleet }, event) => repeat(event, () => fleet.at(event.instance).die('kill')),

  disconnect: ({ fleet }, event) => repeat(event, () => fleet.at(event.instance).disconnect()),

  /** Pauses one instance, or all of them. */
  async pause({ fleet }, event) {
    const chosen = event.instance === undefined ? fleet.slots : [fleet.at(event.instance)];
    const instances = chosen.filter(({ state }) => state === 'running');
    const pauses = instances.map((instance) => instance.pause());
    await time.sleep(ms(event.for));
    await Promise.all([...pauses, ...instances.map((instance) => instance.resume())]);
  },

  stopBroker(world, event) {
    const { broker, fleet, history } = world;
    const stop = () => {
      for (const instance of fleet.alive) history.interrupt(instance, 'disconnect');
      broker.stop();
    };
    return brokerTrouble(world, event, stop, () => broker.start());
  },

  memoryAlarm(world, event) {
    // An instance that closes meanwhile cannot finish moving its failed messages.
    world.history.interruptions++;
    return brokerTrouble(
      world,
      event,
      () => world.broker.block(),
      () => world.broker.unblock(),
    );
  },

  async slowConfirms({ confirmDelays, history }, event) {
    history.interruptions++;
    confirmDelays.push(ms(event.by));
    await time.sleep(ms(event.for));
    confirmDelays.splice(confirmDelays.indexOf(ms(event.by)), 1);
    history.note('slowConfirms is over');
  },

  /** The provider fails every call that starts meanwhile. */
  outage: (world, event) =>
    during(
      world,
      event,
      () => (world.outage = { since: time.now }),
      () => (world.outage = undefined),
    ),
};
