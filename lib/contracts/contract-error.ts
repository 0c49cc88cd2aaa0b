import { printable, RabbitError } from '../util/errors.js';
import { hideFields } from '../util/hidden-fields.js';

/** One thing that is wrong with a payload. */
export interface ContractIssue {
  /** The keys that lead to it; none for the payload as a whole. */
  readonly path: readonly (string | number)[];
  /** The schema's message, which may quote the value. It is not sent to an RPC caller. */
  readonly message: string;
}

/** More issues than this would not fit in a dead letter's headers. */
const PATHS_NAMED = 20;
const LONGEST_PATH = 100;

function pathText({ path }: ContractIssue): string {
  const text = path.map((key, index) => (typeof key === 'number' ? `[${key}]` : index > 0 ? `.${key}` : key)).join('');
  return printable(text.slice(0, LONGEST_PATH)) || '(root)';
}

export function listPaths(issues: readonly ContractIssue[]): string {
  const paths = [...new Set(issues.map(pathText))];
  const more = paths.length - PATHS_NAMED;
  return paths.slice(0, PATHS_NAMED).join(', ') + (more > 0 ? ` and ${more} more` : '');
}

/** A payload or a reply breaks its contract. The message names paths, and never values. */
export class ContractError extends RabbitError {
  override readonly name = 'ContractError';
  readonly code = 'CONTRACT';
  /** What the schema found. Logging the error does not print them, since some schemas quote values. */
  readonly issues: readonly ContractIssue[];

  constructor(message: string, issues: readonly ContractIssue[]) {
    super(message);
    this.issues = issues;
    hideFields(this, 'name', 'code');
  }

  /** The error as a caller gets it: with the issues' paths alone. */
  toJSON(): { code: 'CONTRACT'; message: string; issues: Pick<ContractIssue, 'path'>[] } {
    const issues = this.issues.slice(0, PATHS_NAMED).map(({ path }) => ({ path }));
    return { code: this.code, message: this.message, issues };
  }
}
