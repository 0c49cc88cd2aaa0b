import { randomUUID } from 'node:crypto';
import type { ForwardingServices } from '../forwarding/forwarder.js';
import { asCount, asText } from '../message/headers.js';
import type { ConsumerChannel } from '../receiving/consumer-channel.js';
import type { ReceivedMessage, Wait } from '../receiving/received-message.js';
import { JOURNAL } from '../util/defaults.js';
import type { KeyLimits, StartStore } from './dispatch/key-limits.js';
import type { StartGroup } from './dispatch/start-log.js';
import { Journal } from './journal.js';

const retryEntry = ({ source, identity, partitionKey = '' }: ReceivedMessage): string =>
  `retry\n${source}\n${partitionKey}\n${identity}`;

/**
 * Keeps in the broker what holds a queue's keys back, for whichever instance gets them next: the attempt and due time
 * of each retry in place, and the recent starts of each key that has a long rate limit.
 */
export class SavedWaits implements StartStore {
  private readonly journal: Journal;
  private readonly writer = randomUUID();
  private readonly restoredChannels = new WeakSet<ConsumerChannel>();

  constructor(
    private readonly services: ForwardingServices,
    queue: string,
  ) {
    const consequence = 'another instance would not know how long a key still has to wait';
    this.journal = new Journal(services, services.topology.names.waits(queue), consequence);
  }

  /** Sets the message's `savedWait`, and gives `limits` the earlier starts of its source. Returns nothing if there is no need to look. */
  restore(message: ReceivedMessage, limits?: KeyLimits): Promise<void> | undefined {
    const { channel, delivery, source } = message;
    const needsStarts = limits?.hasRateLimit === true && !this.restoredChannels.has(channel);
    if (!needsStarts && !delivery.redelivered) return undefined;
    if (needsStarts) this.restoredChannels.add(channel);
    return this.journal.read().then((entries) => {
      const entry = delivery.redelivered ? entries.get(retryEntry(message)) : undefined;
      const [attempt, dueAt = 0] = [entry?.attempt, entry?.dueAt].map(asCount);
      if (attempt) message.savedWait = { attempt, dueAt, holdsKey: entry?.holdsKey === true };
      for (const { key, starts, per, ...owner } of needsStarts ? entries.values() : []) {
        if (owner.source === source && owner.writer !== this.writer)
          limits?.restore(asText(key) ?? '', parseStarts(asText(starts)), asCount(per) ?? 0);
      }
    });
  }

  saveRetry(message: ReceivedMessage, wait: Wait): void {
    message.savedWait = wait;
    const left = Math.max(0, wait.dueAt - this.services.connector.clock.now());
    void this.journal.write(retryEntry(message), { ...wait, dueAt: Math.ceil(wait.dueAt) }, left + JOURNAL.kept);
  }

  clearRetry(message: ReceivedMessage): void {
    void this.journal.delete(retryEntry(message));
  }

  saveStarts(source: string, key: string, groups: readonly StartGroup[], per: number): Promise<unknown> {
    const starts = groups.map(({ time, count }) => `${Math.ceil(time)}x${count}`).join(' ');
    const lifetime = (groups.at(-1)?.time ?? 0) + per - this.services.connector.clock.now();
    const entry = { source, key, starts, per: Math.ceil(per), writer: this.writer };
    return this.journal.write(`starts\n${key}`, entry, lifetime);
  }

  flushed(): Promise<unknown> {
    return this.journal.flushed();
  }
}

const parseStarts = (text = ''): StartGroup[] =>
  Array.from(text.matchAll(/(\d+)x(\d+)/g), ([, time, count]) => ({ time: Number(time), count: Number(count) }));
