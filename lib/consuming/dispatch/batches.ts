import type { Clock, Timer } from '../../util/clock.js';
import type { NonEmpty } from '../../util/non-empty.js';
import { CONSUMING } from '../../util/tuning/consuming.js';
import type { Messages, ReceivedMessage } from '../../receiving/received-message.js';

export interface BatchRule {
  size: number;
  /** Milliseconds from a batch's first message. */
  wait: number;
}

type BatchRunner = (messages: Messages, payloads: unknown[]) => void;

interface Batch {
  id: string;
  rule: BatchRule;
  source: string;
  messages: NonEmpty<ReceivedMessage>;
  payloads: unknown[];
  timer: Timer;
  run: BatchRunner;
}

/**
 * The incomplete batches of one consumer. Messages share a batch when their rule, their source and their key are the
 * same.
 */
export class Batches {
  private readonly open = new Map<string, Batch>();
  private readonly rules: BatchRule[] = [];

  constructor(private readonly clock: Clock) {}

  /**
   * Whether `idle()` should wait for a batch. A long `wait` is treated like a delay, which a test skips by advancing
   * the clock.
   */
  get isAboutToFlush(): boolean {
    return [...this.open.values()].some(({ rule }) => rule.wait <= CONSUMING.shortBatchWait);
  }

  add(rule: BatchRule, key: string | undefined, message: ReceivedMessage, payload: unknown, run: BatchRunner): void {
    if (!this.rules.includes(rule)) this.rules.push(rule);
    const id = `${this.rules.indexOf(rule)}\n${message.source}${key === undefined ? '' : `\n${key}`}`;
    let batch = this.open.get(id);
    if (batch) batch.messages.push(message);
    else {
      const timer = this.clock.setTimer(rule.wait, () => this.run(created));
      const created: Batch = { id, rule, source: message.source, messages: [message], payloads: [], run, timer };
      this.open.set(id, (batch = created));
    }
    if (batch.payloads.push(payload) >= rule.size) this.run(batch);
  }

  /**
   * Runs the incomplete batches now. `source` limits that to one source, and `except` leaves out the batches of one
   * rule.
   */
  flush(source?: string, except?: BatchRule): void {
    if (this.open.size === 0) return;
    for (const batch of this.open.values())
      if (batch.rule !== except && (source === undefined || batch.source === source)) this.run(batch);
  }

  /** Removes the batches of one source without running them, and returns their messages. */
  take(source: string): ReceivedMessage[] {
    return this.of(source).flatMap((batch) => this.remove(batch).messages);
  }

  messagesOf(source: string): ReceivedMessage[] {
    return this.of(source).flatMap(({ messages }) => messages);
  }

  private of(source: string): Batch[] {
    return [...this.open.values()].filter((batch) => batch.source === source);
  }

  private run(batch: Batch): void {
    this.remove(batch).run(batch.messages, batch.payloads);
  }

  private remove(batch: Batch): Batch {
    this.open.delete(batch.id);
    batch.timer.cancel();
    return batch;
  }
}
