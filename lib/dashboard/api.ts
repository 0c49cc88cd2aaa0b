// What the page and the server say to each other. The page imports these types and nothing else of the library.
import type { DeadLetterGroup } from '../admin/dead-letters/groups.js';
import type { IndexedLetter, LetterRow } from '../admin/dead-letters/letter-index.js';
import type { Diagram } from '../admin/queues/diagram.js';
import type { NamespaceOverview, QueueOverview } from '../admin/queues/overview.js';
import type { OutboxOverview, Problem } from '../admin/queues/problems.js';

/** A value after a trip through JSON. */
export type Json<T> = T extends Date
  ? string
  : T extends (infer Item)[]
    ? Json<Item>[]
    : T extends object
      ? { [Name in keyof T]: Json<T[Name]> }
      : T;

export interface Session {
  user: string;
  canWrite: boolean;
  /** The unnamed connection is the empty string. */
  connections: string[];
}

/** Something to show beside a queue's name. */
export interface QueueNote {
  label: string;
  detail: string;
  /** A `problem` is also listed among the things that need a person. */
  tone: 'neutral' | 'warning' | 'problem';
  /** Other instances may differ. */
  isLocal: boolean;
}

export interface QueueRow extends QueueOverview {
  notes: QueueNote[];
}

/** A queue whose dead letters can be browsed. */
export interface LetterSource {
  name: string;
  /** The queue that holds them. */
  holder: string;
  count: number | null;
  /** The holder has other queues' letters too, and `count` includes them. */
  isShared: boolean;
}

export interface Figures {
  scope: 'application' | 'virtual host';
  problems: (Problem & { isLocal?: boolean })[];
  queues: QueueRow[];
  namespaces: NamespaceOverview[];
  letterSources: LetterSource[];
  outbox?: OutboxOverview;
  /** Absent where the dashboard runs outside the application. */
  instance?: { name: string; consumes: number; isRelaying: boolean; oldestDue: number };
}

export type Snapshot = { figures: Figures; outage?: undefined } | { figures?: undefined; outage: string };

export interface ScanStatus {
  mark: string;
  /** In milliseconds. */
  age: number;
  total: number;
  indexed: number;
  isCapped: boolean;
}

/** Times are in ISO 8601. */
export type Filters = Partial<Record<'group' | 'text' | 'error' | 'body' | 'header' | 'key' | 'from' | 'to', string>>;

/** The letters that a search found. The digest of their ids lets any instance act on exactly those. */
export interface Matches {
  total: number;
  digest: string;
}

export interface LetterList {
  scan: ScanStatus;
  groups: DeadLetterGroup[];
  /** How many smaller groups are not listed. */
  moreGroups: number;
  matches: Matches;
  letters: LetterRow[];
  offset: number;
  pageSize: number;
  searchedBodyBytes?: number;
}

export interface LetterDetail {
  scan: ScanStatus;
  letter?: IndexedLetter;
  /** No more of the body can be had than this holds. */
  isLoaded: boolean;
}

/**
 * The last time that this browser changed a queue's dead letters, or asked for a new scan. An instance scans again
 * unless its index is newer, or has one of the `marks` that the browser has been given since. `ago` is a duration, so
 * no two clocks need to agree.
 */
export interface LastChange {
  ago: number;
  marks?: string[];
}

export interface Action {
  verb: 'replay' | 'discard';
  selection: { ids: string[] } | { filters: Filters; matches: Matches };
  /** For a replay of one letter: its new body. */
  body?: string;
}

export interface ActionResult {
  done: number;
  asked: number;
  mark: string;
}

export interface Progress {
  phase: 'scanning' | 'acting';
  /** Messages read from the queue so far, and in all. `total` is 0 until the reading has begun. */
  seen: number;
  total: number;
  chosen: number;
}

export interface Results {
  session: Session;
  overview: Snapshot;
  topology: Diagram;
  letters: LetterList;
  letter: LetterDetail;
  action: ActionResult;
}

/** An answer is lines of JSON: any number with progress, and then the result or an error. */
export type Line<Result> = { progress: Progress } | { result: Result } | { error: string };
