import { refuse } from '../../util/checks.js';
import { messageOf } from '../../util/errors.js';
import type { DeadLetterMessage } from './dead-letter-message.js';
import type { DeadLetterProgress, DeadLetters } from './dead-letters.js';
import { Groups, type DeadLetterGroup } from './groups.js';
import { byDeath } from './identity.js';
import {
  EntryPacker,
  letterOf,
  rowOf,
  weightOfEntry,
  type Entry,
  type IndexedLetter,
  type LetterRow,
  type Redact,
} from './indexed-letter.js';

export type { IndexedLetter, LetterRow, Redact };

export const INDEX = {
  /** Past either cap, the oldest are kept. */
  mostLetters: 100_000,
  mostBytes: 90e6,
  /** The bodies share that many bytes, and each gets a prefix between these sizes. */
  bodyBytes: 25e6,
  shortestBody: 256,
  longestBody: 64 * 1024,
  /** How much of a body `load` gives. */
  loadedBody: 256 * 1024,
  pageSize: 50,
};

/** A dead letter must meet every condition. A text matches anywhere, in any letter case. */
export interface LetterQuery {
  group?: string;
  /** In any field, or the id or the message id. */
  text?: string;
  error?: string;
  body?: string;
  /** In lines of `name=value`. */
  header?: string;
  /** In the routing key or the partition key. */
  key?: string;
  from?: Date;
  to?: Date;
}

interface Reporting {
  onProgress?(progress: DeadLetterProgress): void;
}

const SEARCHED = {
  error: ['error'],
  header: ['headers'],
  key: ['routingKey', 'partitionKey'],
  body: ['body'],
  text: ['id', 'messageId', 'error', 'routingKey', 'partitionKey', 'headers', 'body'],
} as const;

function conditionsOf(query: LetterQuery): ((entry: Entry) => boolean)[] {
  const { group, from, to } = query;
  const conditions: ((entry: Entry) => boolean)[] = [];
  if (group) conditions.push(({ cause }) => cause.id === group);
  if (from) conditions.push(({ diedAt }) => diedAt !== undefined && diedAt >= from.getTime());
  if (to) conditions.push(({ diedAt }) => diedAt !== undefined && diedAt <= to.getTime());
  for (const [name, fields] of Object.entries(SEARCHED)) {
    const text = query[name as keyof typeof SEARCHED]?.toLowerCase();
    if (text) conditions.push((entry) => fields.some((field) => entry[field]?.toLowerCase().includes(text)));
  }
  return conditions;
}

/** A searchable picture of a dead-letter queue, from one scan. It holds only what `redact` lets through. */
export class DeadLetterIndex {
  /** Oldest first. */
  private entries: Entry[] = [];
  private unindexed = 0;
  private bodyBytes = 0;
  private scannedAt = new Date(0);

  private constructor(
    private readonly letters: DeadLetters,
    private readonly redact?: Redact,
  ) {}

  static async build(
    letters: DeadLetters,
    { redact, onProgress, cap = INDEX.mostLetters }: Reporting & { redact?: Redact; cap?: number } = {},
  ): Promise<DeadLetterIndex> {
    const index = new DeadLetterIndex(letters, redact);
    await index.scan(cap, onProgress);
    return index;
  }

  get status(): { queue: string; scannedAt: Date; total: number; indexed: number; isCapped: boolean } {
    const { scannedAt, unindexed } = this;
    const indexed = this.entries.length;
    return { queue: this.letters.queue, scannedAt, total: indexed + unindexed, indexed, isCapped: unindexed > 0 };
  }

  /** The largest first. */
  groups(): DeadLetterGroup[] {
    const groups = new Groups();
    for (const { cause, error, diedAt } of this.entries) groups.add(cause, error, diedAt);
    return groups.list();
  }

  /** Oldest first. `searchedBodyBytes` is set if only that much of some bodies could be searched. */
  search(
    query: LetterQuery = {},
    { offset = 0, limit = INDEX.pageSize }: { offset?: number; limit?: number } = {},
  ): { total: number; letters: LetterRow[]; searchedBodyBytes?: number } {
    const matches = this.matching(query);
    const isPartial = Boolean(query.body || query.text) && this.entries.some(({ isTruncated }) => isTruncated);
    return {
      total: matches.length,
      letters: matches.slice(offset, offset + limit).map((entry) => rowOf(entry)),
      ...(isPartial && { searchedBodyBytes: this.bodyBytes }),
    };
  }

  ids(query: LetterQuery = {}): string[] {
    return this.matching(query).map(({ id }) => id);
  }

  letter(id: string): IndexedLetter | undefined {
    const entry = this.entries.find((each) => each.id === id);
    return entry && letterOf(entry);
  }

  /** As `letter`, but reads the queue if the index lacks the dead letter or part of its body. */
  async load(id: string): Promise<IndexedLetter | undefined> {
    const known = this.letter(id);
    if (known && !known.body.isTruncated) return known;
    let loaded: IndexedLetter | undefined;
    await this.letters.scan({ ids: [id] }, (letter, identity) => {
      loaded = letterOf(new EntryPacker(this.redact).pack(letter, identity, INDEX.loadedBody));
    });
    return loaded;
  }

  /** Sends the stored dead letters, never the redacted ones. `body` is an edited text for one of them. */
  async replay(which: string[] | 'all', { body, onProgress }: Reporting & { body?: string } = {}): Promise<number> {
    if (body !== undefined && (which === 'all' || which.length !== 1)) refuse('Edit one dead letter at a time.');
    const transform = body === undefined ? undefined : (letter: DeadLetterMessage) => this.edited(letter, body);
    return this.remove(which, (ids, onRemoved) => this.letters.replayEach({ ids, transform, onProgress }, onRemoved));
  }

  discard(which: string[] | 'all', { onProgress }: Reporting = {}): Promise<number> {
    return this.remove(which, (ids, onRemoved) => this.letters.purgeEach({ ids, onProgress }, onRemoved));
  }

  private async scan(cap: number, onProgress: Reporting['onProgress']): Promise<void> {
    const packer = new EntryPacker(this.redact);
    let bytes = 0;
    /** The oldest that was left out. Nothing newer is taken, so that the index has no gaps. */
    let cutoff: Entry | undefined;
    const trim = (): void => {
      this.entries.sort(byDeath);
      const isOver = (): boolean => this.entries.length > cap || bytes + packer.sharedBytes > INDEX.mostBytes;
      for (let newest; isOver() && (newest = this.entries.pop()); cutoff = newest) bytes -= weightOfEntry(newest);
    };
    const report = (progress: DeadLetterProgress): void => {
      if (this.entries.length > cap || bytes + packer.sharedBytes > INDEX.mostBytes) trim();
      onProgress?.(progress);
    };
    const count = await this.letters.scan({ onProgress: report }, (letter, identity, total) => {
      if (cutoff && byDeath(identity, cutoff) > 0) return;
      const share = Math.floor(INDEX.bodyBytes / Math.min(total, cap));
      this.bodyBytes = Math.max(INDEX.shortestBody, Math.min(INDEX.longestBody, share));
      const entry = packer.pack(letter, identity, this.bodyBytes);
      bytes += weightOfEntry(entry);
      this.entries.push(entry);
    });
    trim();
    this.unindexed = count - this.entries.length;
    this.scannedAt = this.letters.now();
  }

  private matching(query: LetterQuery): Entry[] {
    const conditions = conditionsOf(query);
    return this.entries.filter((entry) => conditions.every((holds) => holds(entry)));
  }

  /** The payload for an edited text. It checks the stored dead letter, whatever the page has shown. */
  private edited(letter: DeadLetterMessage, text: string): unknown {
    const identity = { id: letter.id, time: 0, order: 0, firstRead: 0, reads: 0 };
    const { isEditable, body } = letterOf(new EntryPacker(this.redact).pack(letter, identity, INDEX.loadedBody));
    if (!isEditable) refuse('This dead letter cannot be edited, because it is redacted, binary or too large.');
    if (body.format === 'text') return Buffer.isBuffer(letter.payload) ? Buffer.from(text) : text;
    let payload: unknown;
    try {
      payload = JSON.parse(text);
    } catch (error) {
      refuse(`The body is not valid JSON: ${messageOf(error)}`);
    }
    // As bytes, long numbers keep their digits. A codec's own format has to be written from the value.
    return /json/i.test(letter.properties.contentType ?? 'json') ? Buffer.from(text) : payload;
  }

  private async remove(
    which: string[] | 'all',
    act: (ids: string[] | undefined, onRemoved: (id: string) => void) => Promise<number>,
  ): Promise<number> {
    const removed = new Set<string>();
    let gone = removed;
    try {
      const count = await act(which === 'all' ? undefined : which, (id) => removed.add(id));
      // Those that it did not find had already left the queue.
      if (which === 'all') [this.entries, this.unindexed] = [[], 0];
      else gone = new Set(which);
      return count;
    } finally {
      const indexed = this.entries.filter(({ id }) => removed.has(id)).length;
      this.unindexed = Math.max(0, this.unindexed - (removed.size - indexed));
      this.entries = this.entries.filter(({ id }) => !gone.has(id));
    }
  }
}
