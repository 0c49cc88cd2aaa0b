import { createHash, randomUUID } from 'node:crypto';
import type { ForwardingServices } from '../forwarding/forwarder.js';
import { asCount, asText } from '../message/headers.js';
import type { MessageChannel, ReceivedMessage, Wait } from '../receiving/received-message.js';
import { JOURNAL } from '../util/tuning/consuming.js';
import type { KeyLimits, StartStore } from './dispatch/key-limits.js';
import type { StartGroup } from './dispatch/start-log.js';
import { Journal, type Entries } from './journal.js';

const retryEntry = ({ source, identity }: ReceivedMessage, key?: string): string =>
  `retry ${createHash('sha256')
    .update(JSON.stringify([source, key, identity]))
    .digest('base64url')}`;

/**
 * Saves in the broker what delays each key, for the instance that gets the key next. That is the attempt and due time
 * of each retry in place, and the recent starts of each key whose rate limit has a long window.
 */
export class SavedWaits implements StartStore {
  private readonly journal: Journal;
  private readonly writer = randomUUID();
  private readonly found = new WeakMap<ReceivedMessage, Entries>();
  private readonly restoredChannels = new WeakSet<MessageChannel>();

  constructor(
    private readonly services: ForwardingServices,
    queue: string,
  ) {
    const consequence = 'another instance would not know how long a key still has to wait';
    this.journal = new Journal(services, services.topology.names.waits(queue), consequence);
  }

  get isBlocked(): boolean {
    return this.journal.isBlocked;
  }

  /** Reads what `retryOf` needs, and gives `limits` the earlier starts of its source. Returns nothing if there is no need to look. */
  restore(message: ReceivedMessage, limits?: KeyLimits): Promise<void> | undefined {
    const { channel, delivery, source } = message;
    const needsStarts = limits?.hasRateLimit === true && !this.restoredChannels.has(channel);
    if (!needsStarts && !delivery.redelivered) return undefined;
    if (needsStarts) this.restoredChannels.add(channel);
    return this.journal.read().then((entries) => {
      if (delivery.redelivered && entries.size > 0) this.found.set(message, entries);
      for (const { key, starts, per, ...owner } of needsStarts ? entries.values() : []) {
        if (owner.source === source && owner.writer !== this.writer)
          limits?.restore(asText(key) ?? '', parseStarts(asText(starts)), asCount(per) ?? 0);
      }
    });
  }

  /** A message's key is known only once it is decoded. */
  retryOf(message: ReceivedMessage, key?: string): Wait | undefined {
    if (!message.delivery.redelivered) return undefined;
    const entry = this.found.get(message)?.get(retryEntry(message, key));
    this.found.delete(message);
    if (!entry) return undefined;
    const [attempt, dueAt = 0] = [entry.attempt, entry.dueAt].map(asCount);
    return attempt ? { attempt, dueAt, holdsKey: entry.holdsKey === true } : undefined;
  }

  saveRetry(message: ReceivedMessage, key: string | undefined, wait: Wait): void {
    message.savedWait = wait;
    const left = Math.max(0, wait.dueAt - this.services.connector.clock.now());
    void this.journal.write(
      retryEntry(message, key),
      { ...wait, dueAt: Math.ceil(wait.dueAt) },
      left + JOURNAL.retention,
    );
  }

  clearRetry(message: ReceivedMessage, key?: string): void {
    void this.journal.delete(retryEntry(message, key));
  }

  saveStarts(source: string, key: string, groups: readonly StartGroup[], per: number): Promise<unknown> {
    const starts = groups.map(({ time, count }) => `${Math.ceil(time)}x${count}`).join(' ');
    const lifetime = Math.max(0, (groups.at(-1)?.time ?? 0) + per - this.services.connector.clock.now());
    const entry = { source, key, starts, per: Math.ceil(per), writer: this.writer };
    return this.journal.write(`starts\n${key}`, entry, lifetime);
  }

  flushed(): Promise<unknown> {
    return this.journal.flushed();
  }
}

const parseStarts = (text = ''): StartGroup[] =>
  Array.from(text.matchAll(/(\d+)x(\d+)/g), ([, time, count]) => ({ time: Number(time), count: Number(count) }));
