// Each fault breaks something and mends it. One that takes the broker away resolves to the time that recovery took.
import { setTimeout as sleep } from 'node:timers/promises';
import { operate, probeQueue } from './observer.js';
import { EXCHANGE, featureKey, QUEUES, TENANT_RETRIES } from './workload.js';

/** More than the 32 undeliverable messages that would stop the broker's own dead-lettering. */
const BATCH = 100;
/** A due message with no route is tried for longer than this. */
const BRIEF = 2400;
/** Delays that nothing else in a run uses, so that each needs a new queue. Later turns reuse them. */
const UNUSED_DELAYS = [6000, 7000, 9000, 10_000, 20_000, 30_000, 40_000, 50_000];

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

/** Resolves to their ids, once each call has settled. */
const send = ({ fleet }, size, content) => fleet.publishers[0].child.ask('send', size, { work: 0, ...content });
const delayTo = (key, delay) => ({ kind: 'delay', key, delay });
const ofTenant = (kind, partitionKey, more) => ({ kind, key: QUEUES.tenants, partitionKey, ...more });
const newKey = ({ random }, name) => `${name}/${random.below(1e9)}`;
const askConsumers = ({ fleet }, ...question) =>
  Promise.all(fleet.consumers.map(({ child }) => child.ask(...question)));

async function waitFor({ ledger }, isDone) {
  while ((ledger.catchUp(), !isDone())) await sleep(200);
}

/** Makes the tenants' partition change hands, whichever consumer has it. */
async function moveTenants(scene) {
  const { fleet, random } = scene;
  await replace(fleet.consumers[1], random.pick(['SIGKILL', 'SIGTERM']));
  for (const proxy of fleet.consumers[0].proxies) proxy.cut();
}

/** Puts another tenant's messages behind the backlog, and expects them to run before the `awaited` ones have ended. */
async function sendPast(scene, awaited) {
  const ids = await send(scene, 5, ofTenant('bystander', newKey(scene, 'bystander')));
  scene.ledger.mustPass(ids, awaited);
  await waitFor(scene, () => !scene.ledger.isAnyMissing(ids));
}

/** `weight` is a fault's share of every thirty. */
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
  'kill the nodes after a first use': {
    weight: 1,
    async strike(scene) {
      const { cluster } = scene;
      scene.firstUses = (scene.firstUses ?? 0) + 1;
      await send(scene, BATCH, delayTo(QUEUES.work, UNUSED_DELAYS[(scene.firstUses - 1) % UNUSED_DELAYS.length]));
      await cluster.kill();
      const [took] = await Promise.all([recovery(scene, cluster.nodes), cluster.start()]);
      return took;
    },
  },
  'take every application away': {
    weight: 1,
    async strike(scene) {
      const { fleet, random } = scene;
      const others = fleet.members.filter((member) => !fleet.veterans.includes(member));
      const proxies = (method) => fleet.veterans.forEach((each) => each.proxies.forEach((proxy) => proxy[method]()));
      await send(scene, BATCH, delayTo(QUEUES.work, 2500));
      // To the broker, an application that cannot reach it is down.
      proxies('refuse');
      proxies('cut');
      await Promise.all(others.map((member) => member.end('SIGKILL')));
      await sleep(3000 + random.below(2000));
      proxies('accept');
      await Promise.all(others.map((member) => member.start()));
    },
  },
  'delete a destination': {
    weight: 1,
    async strike(scene) {
      const [node] = scene.cluster.nodes;
      const queue = `deleted.${scene.random.below(1e9)}`;
      // Deleted first: the broker would lose with it any that came too soon.
      await operate(node, (channel) => channel.assertQueue(queue).then(() => channel.deleteQueue(queue)));
      await send(scene, BATCH, { ...delayTo(queue, 1000), exchange: '', kind: 'stray' });
    },
  },
  'fill a destination': {
    weight: 1,
    async strike(scene) {
      await askConsumers(scene, 'pause', QUEUES.side);
      await Promise.all([300, 1000].map((delay) => send(scene, BATCH / 2, delayTo(QUEUES.side, delay))));
      await sleep(1500 + scene.random.below(2000));
      await askConsumers(scene, 'resume', QUEUES.side);
    },
  },
  'unbind a destination': {
    weight: 1,
    async strike(scene) {
      const binding = [QUEUES.side, EXCHANGE, QUEUES.side];
      await operate(scene.cluster.nodes[0], async (channel) => {
        const ids = await send(scene, BATCH / 5, delayTo(QUEUES.side, 300));
        const since = Date.now();
        await channel.unbindQueue(...binding);
        await sleep(1000);
        await channel.bindQueue(...binding);
        if (Date.now() - since > BRIEF) scene.ledger.mayBeParked(ids);
      });
    },
  },
  'deploy a new method': {
    weight: 1,
    async strike(scene) {
      // The other consumer stays at the first version for the whole run, and gets half of these.
      const member = scene.fleet.consumers[1];
      member.version++;
      await replace(member, 'SIGTERM');
      await send(scene, BATCH, { kind: 'feature', key: featureKey(member.version) });
    },
  },
  'slow the handlers down': {
    weight: 1,
    async strike(scene) {
      const { ledger } = scene;
      const disconnects = () => (ledger.catchUp(), JSON.stringify(ledger.disconnects));
      const before = disconnects();
      // Together they outlast the queue's ack timeout.
      const ids = await send(scene, 24, { kind: 'slow', key: QUEUES.slow, work: 500 });
      await waitFor(scene, () => !ledger.isAnyMissing(ids));
      if (disconnects() === before) ledger.mustRunOnce(ids);
    },
  },
  'flood one key': {
    weight: 1,
    async strike(scene) {
      // Without a look-ahead, nothing behind these could start before 500 of them had ended.
      const ids = await send(scene, 600, ofTenant('hot', newKey(scene, 'hot'), { work: 40 }));
      await sendPast(scene, ids.slice(0, 500));
      await moveTenants(scene);
    },
  },
  'make one key wait': {
    weight: 1,
    async strike(scene) {
      const key = newKey(scene, 'waiting');
      const ids = await send(scene, 1, ofTenant('waiting', key, { failures: TENANT_RETRIES.length }));
      await send(scene, 150, ofTenant('waiting', key));
      await sendPast(scene, ids);
      await waitFor(scene, () => scene.ledger.hasFailed(ids[0], TENANT_RETRIES.length));
      await sleep(2000);
      scene.ledger.mustKeepAttempt(ids[0], Date.now());
      await moveTenants(scene);
    },
  },
  'flood a limited key': {
    weight: 1,
    async strike(scene) {
      await send(scene, 80, ofTenant('limited', newKey(scene, 'limited'), { work: 100 }));
      await sleep(1000);
      await moveTenants(scene);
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
