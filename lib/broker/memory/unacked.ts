import type { Timer } from '../../util/clock.js';
import type { Batch, Consumer } from './queue.js';
import type { Entry } from './ready-list.js';
import { preconditionFailed } from './refusals.js';
import type { VirtualHost } from './virtual-host.js';

export interface Pending {
  readonly tag: number;
  readonly consumer: Consumer;
  readonly entry: Entry;
  /** The time at which its ack timeout expires. */
  readonly deadline: number;
  /** The queue has requeued it after an ack timeout, but the client still has to settle its tag. */
  isOverdue: boolean;
}

export const byDeliveryTag = (a: Pending, b: Pending): number => a.tag - b.tag;

/** A channel's deliveries that are not settled yet. */
export class Unacked {
  private readonly byTag = new Map<number, Pending>();
  /** No lower tag is pending, so settling `multiple` never walks the same tags twice. */
  private lowest = 1;
  private timer: Timer | undefined;
  private nextCheck = Infinity;

  constructor(
    private readonly host: VirtualHost,
    private readonly timedOut: (late: Pending[]) => void,
  ) {}

  add(pending: Pending): void {
    if (pending.deadline < this.nextCheck) this.checkAt(pending.deadline);
    this.byTag.set(pending.tag, pending);
    if (pending.tag < this.lowest || this.byTag.size === 1) this.lowest = pending.tag;
  }

  take(tag: number, multiple: boolean): Pending[] {
    if (multiple && tag === 0) return this.takeAll();
    if (!this.byTag.has(tag)) throw preconditionFailed(`unknown delivery tag ${tag}`);
    const taken: Pending[] = [];
    for (let next = multiple ? this.lowest : tag; next <= tag; next++) {
      const pending = this.byTag.get(next);
      if (pending && this.byTag.delete(next)) taken.push(pending);
    }
    if (multiple || tag === this.lowest) this.lowest = tag + 1;
    return taken;
  }

  takeAll(): Pending[] {
    const taken = [...this.byTag.values()].sort(byDeliveryTag);
    this.byTag.clear();
    this.checkAt(Infinity);
    return taken;
  }

  /** One timer serves the whole channel, so that an ack does not have to cancel or reset a timer. */
  private checkAt(deadline: number): void {
    this.timer?.cancel();
    this.nextCheck = deadline;
    if (deadline !== Infinity) this.timer = this.host.setTimer(deadline - this.host.clock.now(), () => this.check());
  }

  private check(): void {
    const now = this.host.clock.now();
    const late: Pending[] = [];
    let next = Infinity;
    for (const pending of this.byTag.values()) {
      if (pending.isOverdue) continue;
      if (pending.deadline <= now) late.push(pending);
      else next = Math.min(next, pending.deadline);
    }
    this.checkAt(next);
    if (late.length > 0) this.timedOut(late);
  }
}

/** Groups deliveries by consumer. Those in `also` get a batch even if they hold nothing. */
export function toBatches(deliveries: Pending[], also: Iterable<Consumer> = []): Batch[] {
  const batches = new Map<Consumer, Batch>();
  for (const consumer of also) batches.set(consumer, { consumer, entries: [] });
  for (const { consumer, entry, isOverdue } of deliveries) {
    if (isOverdue) continue;
    const batch = batches.get(consumer);
    if (batch) batch.entries.push(entry);
    else batches.set(consumer, { consumer, entries: [entry] });
  }
  return [...batches.values()];
}

// RabbitMQ handles batches in the order of its own keys for them, which decides the order of requeued messages.
type Order = (a: Batch, b: Batch) => number;

const compareText = (a: string, b: string): number => Buffer.compare(Buffer.from(a), Buffer.from(b));
const getsFirst: Order = (a, b) => Number(b.consumer.isGet) - Number(a.consumer.isGet);
const bySequence: Order = (a, b) => a.consumer.sequence - b.consumer.sequence;

export const byTag: Order = (a, b) => compareText(a.consumer.tag, b.consumer.tag);
export const byAge: Order = (a, b) => getsFirst(b, a) || (a.consumer.isGet ? byTag : bySequence)(a, b);
export const inSettlingOrder: Order = (a, b) =>
  compareText(a.consumer.queue.name, b.consumer.queue.name) ||
  getsFirst(a, b) ||
  (a.consumer.isGet ? bySequence : byTag)(a, b);
