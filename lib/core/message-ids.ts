import { randomUUID } from 'node:crypto';

const FIRST = 100_000_000;
const LAST = 999_999_999;

/** UUIDs whose last nine digits count up. A fresh random one is a chain of twenty strings, which is slow to keep. */
export class MessageIds {
  private prefix = '';
  private counter = LAST;

  next(): string {
    if (this.counter === LAST) {
      this.prefix = randomUUID().slice(0, -9);
      this.counter = FIRST;
    }
    return this.prefix + this.counter++;
  }
}
