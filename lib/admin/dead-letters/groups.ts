// Dead letters by cause: the error's name, the first frame in the application, and the message without its variable parts.
import type { DeadLetterInfo } from '../../receiving/death-record.js';
import { shortHash } from './identity.js';

/** The dead letters that have one cause. */
export interface DeadLetterGroup {
  /** The same in every process. A selection takes it as `group`. */
  id: string;
  /** Their error. Where the messages differ, `*` stands for each number, id and URL. */
  error: string;
  /** How many there are. */
  count: number;
  /** When the first of them died. Absent for messages that have no record of their death. */
  oldest?: Date;
  /** When the last of them died. */
  newest?: Date;
}

export interface Cause {
  id: string;
  /** The error with its variable parts masked. */
  pattern: string;
}

/** The library stores no more of a message than this. */
const LONGEST_MESSAGE = 1024;
// Neither expression can backtrack further than a few characters.
const URL = /\b[a-z][a-z\d+]{0,15}:\/\/[^\s"'<>]*/gi;
const WORD = /[\w@+=%-]+(?:[.:][\w@+=%-]+)*/g;

function isVariable(word: string): boolean {
  if (/[\d@]/.test(word) || /^[a-f]{6,}$/i.test(word)) return true;
  // A random id may have no digit. Far more of its letters are capitals than in a camel-cased name.
  return word.length >= 16 && /[a-z]/.test(word) && word.replace(/[^A-Z]/g, '').length > word.length / 4;
}

export const maskVariables = (message: string): string =>
  message
    .slice(0, LONGEST_MESSAGE)
    .replace(URL, '*')
    .replace(WORD, (word) => (isVariable(word) ? '*' : word))
    // A list of ids is one cause, however long it is.
    .replace(/\*(?:, ?\*)+/g, '*');

/** The function and the file's name. Folders and line numbers change with each release. */
function applicationFrame(stack = ''): string {
  const isOwn = (line: string): boolean => /^\s+at .*:\d/.test(line) && !/node_modules|[ (]node:/.test(line);
  const frame = (stack.split('\n').find(isOwn) ?? '').trim().replace(/^at (async )?/, '');
  const file = frame.slice(Math.max(frame.lastIndexOf('/'), frame.lastIndexOf('\\')) + 1).split(':', 1)[0];
  return `${frame.slice(0, frame.indexOf(' (') + 1)}${file}`;
}

export function errorOf(death: DeadLetterInfo | undefined): string {
  if (!death) return '(no record)';
  return death.error ? `${death.error.name}: ${death.error.message}` : `(${death.reason})`;
}

export function causeOf(death: DeadLetterInfo | undefined): Cause {
  const error = death?.error;
  const pattern = error ? `${error.name}: ${maskVariables(error.message)}` : errorOf(death);
  return { id: shortHash(`${pattern}\n${applicationFrame(error?.stack)}`), pattern };
}

/** Counts dead letters by cause. */
export class Groups {
  private readonly groups = new Map<string, DeadLetterGroup>();

  /** `time` is in milliseconds. */
  add({ id, pattern }: Cause, error: string, time: number | undefined): void {
    let group = this.groups.get(id);
    if (!group) this.groups.set(id, (group = { id, error, count: 0 }));
    group.count++;
    if (group.error !== error) group.error = pattern;
    if (time === undefined) return;
    if (!group.oldest || time < group.oldest.getTime()) group.oldest = new Date(time);
    if (!group.newest || time > group.newest.getTime()) group.newest = new Date(time);
  }

  /** The largest first. */
  list(): DeadLetterGroup[] {
    return [...this.groups.values()].sort((one, other) => other.count - one.count || (one.id < other.id ? -1 : 1));
  }
}
