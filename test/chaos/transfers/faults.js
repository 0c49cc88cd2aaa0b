// Each fault breaks something and mends it.
import { setTimeout as sleep } from 'node:timers/promises';
import { failOver } from './failover.js';

const aWhile = ({ random }) => sleep(200 + random.below(1500));

const replace = (signal) => async (scene) => {
  const member = scene.random.pick(scene.members);
  await member.end(signal);
  await member.start();
};

const outage = (pick, how) => async (scene) => {
  const victim = pick(scene);
  await victim[how]();
  await aWhile(scene);
  await victim.start();
};

export const FAILOVER = 'fail over to a lagging standby';

export const FAULTS = {
  'kill a service': replace('SIGKILL'),
  'stop a service': replace('SIGTERM'),
  /** For longer than the lease, so that it wakes as a relay whose rows another has sent. */
  async 'freeze a service'({ members, random }) {
    const { child } = random.pick(members);
    void child.signal('SIGSTOP');
    await sleep(5500);
    void child.signal('SIGCONT');
  },
  'kill the database': outage(({ postgres }) => postgres, 'kill'),
  'restart the database': outage(({ postgres }) => postgres, 'stop'),
  [FAILOVER]: failOver,
  async 'cut database connections'({ databaseProxy, random }) {
    for (let cuts = 1 + random.below(3); cuts > 0; cuts--) await sleep(random.below(150)).then(databaseProxy.cut);
  },
  async 'refuse broker connections'(scene) {
    const members = scene.random() < 0.5 ? scene.members : [scene.random.pick(scene.members)];
    const all = (method) => members.flatMap(({ proxies }) => proxies).forEach((proxy) => proxy[method]());
    all('refuse');
    all('cut');
    await aWhile(scene);
    all('accept');
  },
  'kill a node': outage(({ cluster, random }) => random.pick(cluster.nodes), 'kill'),
  'restart the cluster': (scene) => outage(({ cluster }) => cluster, scene.random.pick(['kill', 'stop']))(scene),
};
