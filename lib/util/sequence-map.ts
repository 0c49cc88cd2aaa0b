/** How many empty places there may be before the arrays are compacted. */
const MIN_GAPS = 512;

/**
 * Items by delivery tag or publish number. The numbers must be added in rising order, and the items leave roughly in that
 * order.
 *
 * A `Map` with such a turnover keeps replacing its table. Each old table points to the next, so one that has reached V8's
 * old generation keeps all later ones alive until a full collection.
 */
export class SequenceMap<T> {
  size = 0;
  private numbers: number[] = [];
  /** In the order of `numbers`. An item that was taken leaves a gap. */
  private items: (T | undefined)[] = [];
  /** Every place before this one is a gap. */
  private head = 0;

  /** The lowest number that is present, or `Infinity`. */
  get first(): number {
    return this.numbers[this.head] ?? Infinity;
  }

  add(number: number, item: T): void {
    this.numbers.push(number);
    this.items.push(item);
    this.size++;
  }

  get(number: number): T | undefined {
    return this.items[this.placeOf(number)];
  }

  take(number: number): T | undefined {
    const { items } = this;
    const place = this.placeOf(number);
    const item = items[place];
    if (item === undefined) return undefined;
    items[place] = undefined;
    this.size--;
    while (this.head < items.length && items[this.head] === undefined) this.head++;
    if (items.length > this.size * 2 + MIN_GAPS) this.compact();
    return item;
  }

  values(): T[] {
    return this.items.filter((item) => item !== undefined);
  }

  /** Past the end, if the number is not there. */
  private placeOf(number: number): number {
    const { numbers } = this;
    if (numbers[this.head] === number) return this.head;
    for (let low = this.head, high = numbers.length; low < high;) {
      const middle = (low + high) >>> 1;
      const found = numbers[middle]!;
      if (found === number) return middle;
      if (found < number) low = middle + 1;
      else high = middle;
    }
    return numbers.length;
  }

  private compact(): void {
    this.numbers = this.numbers.filter((_, place) => this.items[place] !== undefined);
    this.items = this.values();
    this.head = 0;
  }
}
