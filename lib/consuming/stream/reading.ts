import { randomUUID } from 'node:crypto';
import type { Delivery } from '../../broker/port.js';
import type { MessageChannel } from '../../receiving/received-message.js';
import type { Clock } from '../../util/clock.js';
import { STREAMS } from '../../util/tuning/streams.js';
import { Condition } from '../../util/waiting.js';
import { anchorAt, type OffsetRange, type Position, type StreamGap } from './position.js';

/** As in `ConsumerChannel`, a slot that is emptied leaves no message in a `Map`'s old tables. */
class Slot {
  constructor(public delivery?: Delivery) {}
}

/**
 * One reader's turn at a stream. To its messages it is their channel, and their tags are their offsets: an ack finishes
 * one, and whatever is not acked stays in the position for the next turn.
 */
export class Reading implements MessageChannel {
  isOpen = true;
  /** The bytes of the unfinished messages. */
  bytes = 0;
  gap?: StreamGap;
  /** No message from this offset on may start, because the stored position does not yet say that it may have. */
  reach = 0;
  private readonly turn = randomUUID();
  private next: number;
  /** What earlier turns left unfinished, and the stream has yet to deliver again. The lowest is last. */
  private readonly owed: OffsetRange[];
  /** In the order of their offsets. */
  private readonly unfinished = new Map<number, Slot>();
  private last?: Delivery;
  private lastOffset = 0;
  /** The offset of a message that waits for `reach`. */
  private wanted = 0;
  private takenSinceSave = 0;
  private saveAgainAt = 0;
  private changes = 0;
  private savedChanges = 0;
  private isSaving = false;
  private isSaveDue = false;
  private isSaveDeferred = false;
  private readonly saves = new Condition();

  constructor(
    readonly start: Position,
    private readonly clock: Clock,
    /** Resolves to false if the position could not be stored, which ends the turn. */
    private readonly store: (position: Position) => Promise<boolean>,
    /** There may be room for another message. */
    private readonly changed: () => void,
  ) {
    this.next = start.next;
    this.gap = start.gap;
    this.owed = start.open.map(([from, to]): OffsetRange => [from, to]).reverse();
  }

  get unsettledCount(): number {
    return this.unfinished.size;
  }

  /** The lowest offset that has yet to be delivered. */
  get expected(): number {
    return this.owed.at(-1)?.[0] ?? this.next;
  }

  get position(): Position {
    const { stream, repeatUntil, suspectUntil } = this.start;
    const open: OffsetRange[] = [];
    for (const offset of this.unfinished.keys()) {
      const range = open.at(-1);
      if (range?.[1] === offset) range[1]++;
      else open.push([offset, offset + 1]);
    }
    const [offset = this.lastOffset] = open[0] ?? [];
    const delivery = this.unfinished.get(offset)?.delivery ?? this.last;
    const anchor = delivery ? anchorAt(offset, delivery) : this.start.anchor;
    for (const [from, to] of [...this.owed].reverse()) open.push([from, to]);
    return { stream, next: this.next, open, anchor, repeatUntil, suspectUntil, turn: this.turn, gap: this.gap };
  }

  /** Gives up what lies before `offset` and was never delivered. Returns how much of that lay before `first`. */
  skipTo(offset: number, first: number): number {
    const countDeleted = (from: number, to: number): number => Math.max(0, Math.min(to, offset, first) - from);
    let deleted = countDeleted(this.next, offset);
    for (let range; (range = this.owed.at(-1)) && range[0] < offset;) {
      deleted += countDeleted(...range);
      if (range[1] <= offset) this.owed.pop();
      else range[0] = offset;
    }
    this.next = Math.max(this.next, offset);
    return deleted;
  }

  /** For the delivery at the `expected` offset. */
  take(offset: number, delivery: Delivery): void {
    const range = this.owed.at(-1);
    if (!range) this.next = offset + 1;
    else if (++range[0] === range[1]) this.owed.pop();
    delivery.tag = this.lastOffset = offset;
    delivery.redelivered = offset < this.start.next || offset < (this.start.repeatUntil ?? 0);
    this.unfinished.set(offset, new Slot((this.last = delivery)));
    this.bytes += delivery.content.length;
    this.takenSinceSave++;
    if (offset >= this.saveAgainAt && !this.isSaving) this.save();
  }

  isSuspect(offset: number): boolean {
    return offset < (this.start.suspectUntil ?? 0);
  }

  /** Asks for a `reach` beyond this offset. */
  extendPast(offset: number): void {
    this.wanted = offset;
    if (!this.isSaving) this.save();
  }

  ack(offset: number): void {
    const slot = this.unfinished.get(offset);
    if (!slot?.delivery || !this.isOpen) return;
    this.bytes -= slot.delivery.content.length;
    slot.delivery = undefined;
    this.unfinished.delete(offset);
    this.changes++;
    if (!this.isSaveDeferred) this.clock.defer(this.saveChanges, STREAMS.saveWithin);
    this.isSaveDeferred = true;
    this.changed();
  }

  /** These three leave the message unfinished. A stream takes nothing back, and has no dead-letter exchange. */
  abandon(): void {}
  requeue(): void {}
  reject(): void {}

  /** Resolves when the stored position has every ack so far. */
  async confirmSettlements(): Promise<void> {
    const { changes } = this;
    if (this.savedChanges < changes) this.save();
    await this.saves.until(() => this.savedChanges >= changes || !this.isOpen);
    if (this.savedChanges < changes) throw new Error('The position was not stored.');
  }

  close(): void {
    this.isOpen = false;
    this.saves.changed();
  }

  /** Stores the position now, or after the save that is under way. */
  save(): void {
    this.isSaveDue = this.isSaving;
    if (this.isSaving || !this.isOpen) return;
    const { changes, position } = this;
    const front = Math.max(this.next, this.wanted);
    const reach = front + this.stride;
    this.reach = Math.min(this.reach, reach);
    this.saveAgainAt = (front + reach) / 2;
    this.takenSinceSave = 0;
    this.isSaving = true;
    void this.store({ ...position, reach }).then((isStored) => {
      this.isSaving = false;
      if (!isStored) return;
      this.reach = reach;
      this.savedChanges = changes;
      this.saves.changed();
      if (this.isSaveDue) this.save();
      this.changed();
    });
  }

  /** It follows the reader's speed. Where a reader has died it is short, so that a second death points to few messages. */
  private get stride(): number {
    const { minAheadOfSaved, maxAheadOfSaved } = STREAMS;
    if (this.next < (this.start.repeatUntil ?? 0)) return minAheadOfSaved;
    return Math.min(maxAheadOfSaved, Math.max(minAheadOfSaved, 4 * this.takenSinceSave));
  }

  private readonly saveChanges = (): void => {
    this.isSaveDeferred = false;
    if (this.savedChanges < this.changes) this.save();
  };
}
