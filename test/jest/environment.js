// Jest's Node environment, without three costs that it puts on code that runs hot, such as the memory broker.
import asyncHooks from 'node:async_hooks';
import { runInContext } from 'node:vm';
import { TestEnvironment } from 'jest-environment-node';

/** A test cannot replace these globals. It can still spy on their methods. */
const BUILT_INS = [
  ['Array', 'ArrayBuffer', 'BigInt', 'Boolean', 'Buffer', 'Function', 'JSON', 'Map', 'Math', 'Number', 'Object'],
  ['Promise', 'Reflect', 'RegExp', 'Set', 'String', 'Symbol', 'Uint8Array', 'WeakMap', 'WeakSet'],
  ['Error', 'RangeError', 'TypeError'],
].flat();

/** Those that the present test file has made. */
const storages = [];

asyncHooks.AsyncLocalStorage = class AsyncLocalStorage extends asyncHooks.AsyncLocalStorage {
  constructor(...args) {
    super(...args);
    storages.push(this);
  }
};

export default class extends TestEnvironment {
  async setup() {
    await super.setup();
    // Reading a global of the sandbox is a call into Node and through a proxy. A constant of the same name is free.
    runInContext(`const { ${BUILT_INS.join(', ')} } = globalThis;`, this.context);
    // amqplib formats a stack trace for every channel that it closes, and jest would map 100 frames of it to the source.
    this.global.Error.stackTraceLimit = 20;
  }

  async teardown() {
    // Node copies every enabled storage to every new promise, so each file would slow down the worker's later files.
    for (const storage of storages.splice(0)) storage.disable();
    await super.teardown();
  }
}
