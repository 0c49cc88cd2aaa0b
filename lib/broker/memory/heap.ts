export interface HeapItem {
  /** Kept by the heap: the item's position, or -1 outside it. */
  heapIndex: number;
}

/** A binary heap that can also remove from the middle, so that nothing cancelled stays behind. */
export class Heap<T extends HeapItem> {
  private readonly items: T[] = [];

  constructor(private readonly compare: (a: T, b: T) => number) {}

  get first(): T | undefined {
    return this.items[0];
  }

  add(item: T): void {
    this.place(item, this.items.push(item) - 1);
  }

  remove(item: T): void {
    if (item.heapIndex < 0) return;
    const last = this.items.pop()!;
    if (last !== item) this.place(last, item.heapIndex);
    item.heapIndex = -1;
  }

  sorted(): T[] {
    return this.items.toSorted(this.compare);
  }

  private place(item: T, start: number): void {
    const { items, compare } = this;
    let index = start;
    for (let parent = this.parentOf(index); parent && compare(item, parent) < 0; parent = this.parentOf(index))
      index = this.move(parent, index);
    for (let child = this.leastChildOf(index); child && compare(child, item) < 0; child = this.leastChildOf(index))
      index = this.move(child, index);
    items[index] = item;
    item.heapIndex = index;
  }

  private parentOf(index: number): T | undefined {
    return index > 0 ? this.items[(index - 1) >> 1] : undefined;
  }

  private leastChildOf(index: number): T | undefined {
    const left = this.items[2 * index + 1];
    const right = this.items[2 * index + 2];
    return left && right && this.compare(right, left) < 0 ? right : left;
  }

  /** Returns the position that the item has left. */
  private move(item: T, to: number): number {
    const from = item.heapIndex;
    this.items[to] = item;
    item.heapIndex = to;
    return from;
  }
}
