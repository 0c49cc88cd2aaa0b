/** An item carries its own links, so it can be in only one list at a time. */
export interface Linked<Item> {
  before?: Item;
  behind?: Item;
}

/** A doubly linked list: adding or removing an item takes constant time, wherever it stands. */
export class JobList<Item extends Linked<Item>> implements Iterable<Item> {
  first?: Item;
  last?: Item;
  size = 0;

  /** Puts `item` in front of `next`, or at the end. */
  insert(item: Item, next?: Item): void {
    const previous = next ? next.before : this.last;
    item.before = previous;
    item.behind = next;
    if (previous) previous.behind = item;
    else this.first = item;
    if (next) next.before = item;
    else this.last = item;
    this.size++;
  }

  remove(item: Item): void {
    const { before, behind } = item;
    if (before) before.behind = behind;
    else this.first = behind;
    if (behind) behind.before = before;
    else this.last = before;
    item.before = item.behind = undefined;
    this.size--;
  }

  find(matches: (item: Item) => boolean): Item | undefined {
    let item = this.first;
    while (item && !matches(item)) item = item.behind;
    return item;
  }

  findLast(matches: (item: Item) => boolean): Item | undefined {
    let item = this.last;
    while (item && !matches(item)) item = item.before;
    return item;
  }

  /** The loop may remove the item that it is at. */
  *[Symbol.iterator](): Iterator<Item> {
    for (let item = this.first, next; item; item = next) {
      next = item.behind;
      yield item;
    }
  }
}
