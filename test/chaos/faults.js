// Each fault breaks something and mends it. One that takes the broker away resolves to the time that recovery took.
import { setTimeout as sleep } from 'node:timers/promises';
import { probeQueue } from './observer.js';

/** From the broker's return until every consumer has started a handler. By default the probe says when it returned. */
async function recovery({ fleet }, nodes, returnedAt) {
  const probe = probeQueue(nodes);
  try {
    const since = returnedAt ?? (await probe.available);
    const deliveries = await Promise.all(fleet.consumers.map(({ child }) => child.ask('nextDelivery')));
    return Math.max(...deliveries) - since;
  } finally {
    probe.stop();
  }
}

/** Calls a method on the proxies of every application, or of just one. */
function someProxies({ fleet, random }) {
  const members = random() < 0.6 ? fleet.members : [random.pick(fleet.members)];
  return (method) => members.forEach(({ proxies }) => proxies.forEach((proxy) => proxy[method]()));
}

async function replace(member, signal) {
  await member.end(signal);
  await member.start();
}

async function sometimesCut(scene) {
  if (scene.random() < 0.5) someProxies(scene)('cut');
  await sleep(500 + scene.random.below(1500));
}

/** `weight` is a fault's share of every twenty. */
export const FAULTS = {
  'kill a consumer': { weight: 3, strike: ({ fleet }) => replace(fleet.consumers[1], 'SIGKILL') },
  'stop a consumer': { weight: 1, strike: ({ fleet }) => replace(fleet.consumers[1], 'SIGTERM') },
  'kill a publisher': { weight: 2, strike: ({ fleet }) => replace(fleet.publishers[1], 'SIGKILL') },
  'cut connections': {
    weight: 5,
    async strike(scene) {
      const proxies = someProxies(scene);
      // A further cut meets the applications while they are reconnecting.
      for (let cuts = 1 + scene.random.below(3); cuts > 0; cuts--) {
        proxies('cut');
        await sleep(scene.random.below(150));
      }
      proxies('cut');
      return recovery(scene, scene.cluster.nodes, Date.now());
    },
  },
  'refuse connections': {
    weight: 2,
    async strike(scene) {
      const proxies = someProxies(scene);
      proxies('refuse');
      proxies('cut');
      await sleep(1200 + scene.random.below(2000));
      proxies('accept');
      return recovery(scene, scene.cluster.nodes, Date.now());
    },
  },
  'freeze connections': {
    weight: 3,
    async strike(scene) {
      const proxies = someProxies(scene);
      proxies('freeze');
      // Some freezes pass unnoticed, and some outlast the heartbeat.
      await sleep(scene.random.pick([1000, 3000, 7000]));
      proxies('thaw');
      return recovery(scene, scene.cluster.nodes, Date.now());
    },
  },
  'kill a node': {
    weight: 2,
    async strike(scene) {
      const { nodes } = scene.cluster;
      const victim = scene.random.pick(nodes);
      await victim.kill();
      const took = await recovery(
        scene,
        nodes.filter((node) => node !== victim),
      );
      await Promise.all([victim.start(), sometimesCut(scene)]);
      return took;
    },
  },
  'raise the memory alarm': {
    weight: 1,
    async strike(scene) {
      const node = scene.random.pick(scene.cluster.nodes);
      await node.setMemoryAlarm(true);
      await sometimesCut(scene);
      await node.setMemoryAlarm(false);
      return recovery(scene, scene.cluster.nodes);
    },
  },
  'restart the cluster': {
    weight: 1,
    async strike(scene) {
      const { cluster, random } = scene;
      await (random() < 0.7 ? cluster.kill() : cluster.stop());
      const [took] = await Promise.all([recovery(scene, cluster.nodes), cluster.start()]);
      return took;
    },
  },
};

/** Holds every kind once before any twice, so that a short run meets them all. */
export function schedule(count, kinds, random) {
  const rounds = Math.max(...kinds.map((kind) => FAULTS[kind].weight));
  const deck = Array.from({ length: rounds }, (_, round) => kinds.filter((kind) => FAULTS[kind].weight > round)).flat();
  return Array.from({ length: count }, (_, index) => ({ kind: deck[index % deck.length], place: random() }))
    .sort((a, b) => a.place - b.place)
    .map(({ kind }) => kind);
}
