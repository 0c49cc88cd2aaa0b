// Import this first: it sees only the emitters that are made after it.
import { EventEmitter } from 'node:events';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { getHeapCodeStatistics } from 'node:v8';

const emitters = new Set();
const forget = new FinalizationRegistry((reference) => emitters.delete(reference));
const { init } = EventEmitter;
EventEmitter.init = function (...args) {
  const reference = new WeakRef(this);
  emitters.add(reference);
  forget.register(this, reference);
  return init.apply(this, args);
};

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const listenersOf = (emitter) => sum(emitter.eventNames().map((name) => emitter.listenerCount(name)));

/** The heap after a full collection, the channels, and the listeners on every live emitter and on the library's own. */
export async function vitals(modules) {
  for (let pass = 0; pass < 2; pass++) {
    await nextTurn();
    globalThis.gc();
  }
  const live = new Set([process, ...Array.from(emitters, (reference) => reference.deref()).filter(Boolean)]);
  const providers = [...modules.values()].flatMap((module) => [...module.providers.values()]);
  const connectors = new Set(providers.flatMap(({ instance }) => instance?.services?.connector ?? []));
  if (connectors.size === 0) throw new Error("The library's listeners are not where they were.");
  const ownListeners = sum(
    [...connectors].flatMap(({ events }) => Array.from(events.listeners.values(), ({ size }) => size)),
  );
  // Only amqplib's channels listen for deliveries.
  const channels = [...live].filter((emitter) => emitter.listenerCount('delivery') > 0).length;
  const heap = process.memoryUsage().heapUsed;
  const { code_and_metadata_size: code, bytecode_and_metadata_size: bytecode } = getHeapCodeStatistics();
  return {
    channels,
    heap,
    heapWithoutCode: heap - code - bytecode,
    listeners: sum(Array.from(live, listenersOf)) + ownListeners,
  };
}
