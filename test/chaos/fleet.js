// The applications of a run. Each reaches every node through proxies of its own.
import { join } from 'node:path';
import { startChild } from '../faults/process/child.js';
import { amqpUrl } from '../support/rabbit/management.js';
import { startProxy } from '../support/rabbit/proxy.js';

/** A place for one application, which successive processes fill. */
class Member {
  #generation = 0;
  #isExpectedToEnd = false;
  rate = 0;
  /** How many deploys it has had. */
  version = 0;

  constructor(role, number, proxies, run) {
    Object.assign(this, { role, number, proxies, run });
  }

  async start() {
    const { folder, ledger, random, switches, crashed } = this.run;
    const name = (this.name = `${this.role}${this.number}.${++this.#generation}`);
    const journal = join(folder, `${name}.jsonl`);
    const urls = this.proxies.map(({ port }) => amqpUrl(port));
    ledger.follow(name, journal);
    this.#isExpectedToEnd = false;
    const script = new URL(`${this.role}.js`, import.meta.url);
    this.child = startChild(script, {
      name,
      journal,
      urls,
      ...switches,
      version: this.version,
      seed: random.below(2 ** 30),
    });
    this.child.exited.then((end) => this.#isExpectedToEnd || crashed(new Error(`${name}: ${JSON.stringify(end)}`)));
    await this.child.ask('ready');
    if (this.rate > 0) await this.setRate(this.rate);
  }

  setRate(rate) {
    return this.child.ask('setRate', (this.rate = rate));
  }

  async end(signal) {
    this.#isExpectedToEnd = true;
    this.run.ledger.killed(this.name, Date.now(), signal);
    await this.child?.signal(signal);
  }
}

/** Two consumers and two publishers. The first of each is never killed, so that a leak has time to show. */
export async function createFleet(nodes, run) {
  const members = [];
  for (const role of ['consumer', 'publisher']) {
    for (const number of [1, 2]) {
      // Each starts on another node.
      const order = nodes.map((_, index) => nodes[(index + members.length) % nodes.length]);
      members.push(new Member(role, number, await Promise.all(order.map(({ port }) => startProxy(port))), run));
    }
  }
  return {
    members,
    consumers: members.filter(({ role }) => role === 'consumer'),
    publishers: members.filter(({ role }) => role === 'publisher'),
    veterans: members.filter(({ number }) => number === 1),
    async dispose() {
      await Promise.all(members.map((member) => member.end('SIGKILL')));
      await Promise.all(members.flatMap(({ proxies }) => proxies.map((proxy) => proxy.close())));
    },
  };
}
