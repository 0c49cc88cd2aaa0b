// The instances of the application, and the supervisor that restarts those that die.
import { Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { NestMicroservice } from '@nestjs/microservices';
import { DeadLetter, QueueConsumer, RabbitClient, RabbitModule, RabbitServer, rabbitTransport } from 'nestjs-warren';
import { controllerWith } from '../support/handlers.js';
import { scheduleControllers } from './schedules.js';
import { Network } from './network.js';
import { EXCHANGE, isStream, limitOfKey, QUEUE, RESTART_DELAY } from './scenario.js';
import { streamConsumer } from './streams.js';
import { time } from './virtual-time.js';

/** Nothing can end a crash loop during a memory alarm, and thousands of starts would take long to simulate. */
const BACK_OFF = { afterStarts: 100, delay: 60_000 };

/** The default `drainTimeout`, and time to close. */
const LONGEST_SHUTDOWN = 35_000;

// At each start Nest looks on disk for its WebSocket package. That takes real time, in which virtual time would run on.
NestMicroservice.prototype.loadSocketModule = async () => {};

function perKeyFor(scenario) {
  const entries = Object.entries(scenario.consumer.perKey).map(([option, value]) => [
    option,
    Array.isArray(value) ? (key) => limitOfKey(scenario, option, key) : value,
  ]);
  return Object.fromEntries(entries);
}

function decoratorsFor(scenario) {
  const { queue, consumer, deadLetter } = scenario;
  const perKey = consumer?.perKey && perKeyFor(scenario);
  const orderBy = consumer?.orderBy && ((payload) => payload.key);
  const options = { ...consumer, orderBy, perKey, queue: { name: QUEUE, ...queue }, exchange: EXCHANGE };
  return [
    (isStream(scenario) ? streamConsumer : QueueConsumer)(options),
    ...(deadLetter ? [DeadLetter(deadLetter)] : []),
  ];
}

/** A sabotage: the library loses whatever it has recorded beside the queue. */
function deleteLibraryQueues(broker) {
  for (const name of broker.queues()) if (name !== QUEUE && name !== `${QUEUE}.dlq`) broker.deleteQueue(name);
}

/** One process, from its start to its death. */
class Instance {
  /** `starting`, `running`, `stopping` or `dead`. */
  state = 'starting';
  pauses = 0;
  #world;
  #network;
  #app;
  #closing;

  constructor(world, name) {
    this.name = name;
    this.#world = world;
    this.#network = new Network(world.broker, () => Math.max(0, ...world.confirmDelays));
    this.started = this.#start();
  }

  async pause() {
    if (this.pauses++ > 0) return;
    this.#note('pauses');
    await this.#app.get(RabbitServer).pause(QUEUE);
  }

  async resume() {
    if (--this.pauses > 0 || this.state !== 'running') return;
    this.#note('resumes');
    await this.#app.get(RabbitServer).resume(QUEUE);
  }

  get deadLetters() {
    return this.#app.get(RabbitClient).deadLetters(QUEUE);
  }

  disconnect() {
    this.#note('loses its connections');
    this.#world.history.interrupt(this, 'disconnect');
    this.#network.cut();
  }

  /** Shuts down as in a deploy, and then the process ends. */
  async stop() {
    await this.started;
    if (this.state !== 'running') return;
    this.state = 'stopping';
    this.#note('begins to shut down');
    const { history } = this.#world;
    const limit = time.after(LONGEST_SHUTDOWN, () => history.abort('shutdown-hangs', `${this.name} never closed.`));
    void this.#keepTimersExact();
    await this.#close();
    limit.cancel();
    if (this.state === 'dead') return;
    if (history.runningIn(this).length > 0) history.interrupt(this, 'shutdown');
    this.#end('has shut down');
  }

  /** Dies with no clean-up. `cause` is `kill`, or `crash` when a message did it. */
  die(cause) {
    if (this.state === 'dead') return;
    this.#world.history.interrupt(this, cause);
    this.#end(cause === 'crash' ? 'crashes' : 'is killed');
    this.#world.fleet.replaceLater(this);
  }

  /** Closing only frees its timers and signal listeners: it can no longer reach the broker or the provider. */
  discard() {
    this.state = 'dead';
    this.#network.unplug();
    return this.started.then(() => this.#close());
  }

  /** Shutdown has short timeouts, which the simulation would take for polls and fire late. */
  async #keepTimersExact() {
    while (this.state === 'stopping') {
      time.noteActivity();
      await time.sleep(2000);
    }
  }

  #end(how) {
    this.#note(how);
    void this.discard();
  }

  #close() {
    return (this.#closing ??= this.#app?.close());
  }

  #note(text) {
    this.#world.history.note(`${this.name} ${text}`);
  }

  async #start() {
    const world = this.#world;
    const settings = { ...world.scenario, ...world.scenario.sabotage };
    if (settings.deletesLibraryQueues) deleteLibraryQueues(world.broker);
    const controller = controllerWith(decoratorsFor(settings), (payload, context) =>
      this.state === 'dead' ? undefined : world.handle(world, this, payload, context),
    );
    class Application {}
    const rabbit = RabbitModule.forRoot({ broker: this.#network, limits: settings.limits });
    Module({ imports: [rabbit], controllers: [controller, ...scheduleControllers(world, this, settings)] })(
      Application,
    );
    const outagesBefore = world.brokerTrouble.begun - world.brokerTrouble.current;
    try {
      const options = { ...rabbitTransport(), logger: world.history.logger, abortOnError: false };
      this.#app = await NestFactory.createMicroservice(Application, options);
      this.#app.get(RabbitClient).on('breaker', (_queue, state) => this.#note(`has its breaker ${state}`));
      await this.#app.listen();
      if (this.state === 'dead') return;
      this.state = 'running';
      this.#note('has started');
    } catch (error) {
      if (this.state === 'dead') return;
      if (world.brokerTrouble.begun === outagesBefore) world.history.abort('start-fails', error.message);
      this.#end(`fails to start: ${error.message}`);
      world.fleet.replaceLater(this);
    }
  }
}

export class Fleet {
  /** The instances that the supervisor keeps up, by slot. */
  slots = [];
  /** Whether two instances have ever been alive at once. */
  hasOverlapped = false;
  #world;
  #all = [];

  constructor(world) {
    this.#world = world;
  }

  at(slot = 0) {
    return this.slots[slot % this.slots.length];
  }

  get alive() {
    return this.#all.filter(({ state }) => state !== 'dead');
  }

  async scale(count) {
    const leaving = this.slots.splice(count);
    while (this.slots.length < count) this.slots.push(this.#launch());
    await Promise.all([...leaving.map((instance) => instance.stop()), ...this.slots.map(({ started }) => started)]);
  }

  /** Replaces the instances one after another. */
  async deploy(stopsFirst) {
    for (let slot = 0; slot < this.slots.length; slot++) {
      const old = this.slots[slot];
      if (stopsFirst) await old.stop();
      if (this.slots[slot] !== old) continue;
      await (this.slots[slot] = this.#launch()).started;
      await old.stop();
    }
  }

  replaceLater(instance) {
    const backsOff = this.#world.ongoing.memoryAlarm > 0 && this.#all.length > BACK_OFF.afterStarts;
    time.after(backsOff ? BACK_OFF.delay : RESTART_DELAY, () => {
      const slot = this.slots.indexOf(instance);
      if (slot >= 0) this.slots[slot] = this.#launch();
    });
  }

  discard() {
    this.slots = [];
    return Promise.all(this.#all.map((instance) => instance.discard()));
  }

  #launch() {
    this.hasOverlapped ||= this.alive.length > 0;
    const instance = new Instance(this.#world, `instance ${this.#all.length + 1}`);
    this.#all.push(instance);
    return instance;
  }
}
