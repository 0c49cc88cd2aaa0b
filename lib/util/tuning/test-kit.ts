import { MiB } from '../limits.js';

/** `MemoryBroker`. Times are in milliseconds. */
export const TEST_KIT = {
  idleTimeout: 4000,
  /** The messages that `published` keeps, and their bytes. */
  history: 100_000,
  historyBytes: 128 * MiB,
  /** Turns of the event loop to spin through before sleeping between checks. */
  eagerTurns: 50,
  /** How long a handler may make no progress before `advance` takes it to be waiting for the clock: at first, and again. */
  stall: 500,
  knownStall: 20,
} as const;
