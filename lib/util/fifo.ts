const SLACK = 64;

/** First in, first out, at a constant cost: `Array.shift` moves every item of a long array. */
export class Fifo<T> {
  private items: (T | undefined)[] = [];
  private start = 0;

  get length(): number {
    return this.items.length - this.start;
  }

  get first(): T | undefined {
    return this.items[this.start];
  }

  push(item: T): void {
    this.items.push(item);
  }

  shift(): T | undefined {
    if (this.length === 0) return undefined;
    const item = this.items[this.start];
    this.items[this.start++] = undefined;
    if (this.start >= SLACK && this.start >= this.length) {
      this.items = this.items.slice(this.start);
      this.start = 0;
    }
    return item;
  }

  toArray(): T[] {
    return this.items.slice(this.start) as T[];
  }
}
