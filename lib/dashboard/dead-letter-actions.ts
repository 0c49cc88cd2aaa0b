import { createHash, randomUUID } from 'node:crypto';
import type { Log } from '../util/logger.js';
import { counted } from '../util/counted.js';
import { ConfigurationError, messageOf, printable, quote } from '../util/errors.js';
import { realNow } from '../util/real-time.js';
import { DASHBOARD } from '../util/tuning/admin.js';
import type { Action, ActionResult, Filters, LastChange, LetterDetail, LetterList } from './api.js';
import type { LetterSource, Progress, ScanStatus } from './api.js';
import { HttpError } from './http.js';
import { isCurrentSince, type Indexes, type Scan, type Tracker } from './indexes.js';
import { queryOf } from './requests.js';

const digestOf = (ids: string[]): string => createHash('sha256').update(ids.join()).digest('base64url');

function statusOf({ startedAt, index, marks }: Scan): ScanStatus {
  const { total, indexed, isCapped } = index.status;
  return { mark: marks.at(-1) ?? '', age: Math.round(realNow() - startedAt), total, indexed, isCapped };
}

const isSmall = ({ index }: Scan): boolean => index.status.total <= DASHBOARD.smallQueue;

/** Lists, shows, replays or discards the dead letters of one queue, for one request. */
export class DeadLetterActions {
  private readonly isCurrent: (scan: Scan) => boolean;

  constructor(
    private readonly indexes: Indexes,
    private readonly source: LetterSource,
    change: LastChange | undefined,
    private readonly tracker: Tracker,
  ) {
    this.isCurrent = isCurrentSince(change);
  }

  async list(filters: Filters, wantedOffset = 0): Promise<LetterList> {
    const query = queryOf(filters);
    const isOpening = wantedOffset === 0 && Object.keys(filters).length === 0;
    const isRecent = isCurrentSince({ ago: DASHBOARD.rescanSmallAfter });
    const scan = await this.scan((each) => !isOpening || !isSmall(each) || isRecent(each));
    const { pageSize, maxGroups } = DASHBOARD;
    const ids = scan.index.ids(query);
    // The last page may have been emptied since the link to it was made.
    const offset = Math.min(wantedOffset, Math.max(0, Math.ceil(ids.length / pageSize) - 1) * pageSize);
    const { letters, searchedBodyBytes } = scan.index.search(query, { offset, limit: pageSize });
    const groups = scan.index.groups();
    return {
      scan: statusOf(scan),
      groups: groups.filter(({ id }, rank) => rank < maxGroups || id === query.group),
      moreGroups: Math.max(0, groups.length - maxGroups),
      matches: { total: ids.length, digest: digestOf(ids) },
      letters,
      offset,
      pageSize,
      searchedBodyBytes,
    };
  }

  /** A link may come from an instance with a newer index. The whole body costs a scan, so it must be asked for. */
  async letter(id: string, wantsWhole: boolean): Promise<LetterDetail> {
    const scan = await this.scanWith([id]);
    const known = scan.index.letter(id);
    if (!known?.body.isTruncated) return { scan: statusOf(scan), letter: known, isLoaded: true };
    if (!wantsWhole) return { scan: statusOf(scan), letter: known, isLoaded: false };
    this.tracker.progress = { phase: 'scanning', seen: 0, total: 0, chosen: 0 };
    const letter = await this.indexes.whileReading(this.source, () => scan.index.load(id));
    return { scan: statusOf(scan), letter, isLoaded: true };
  }

  /** It runs to its end even if the page is closed. */
  async act({ verb, selection, body }: Action, user: string, log: Log): Promise<ActionResult> {
    const { scan, ids } = await this.resolve(selection);
    const { index } = scan;
    const progress: Progress = (this.tracker.progress = { phase: 'acting', seen: 0, total: 0, chosen: 0 });
    const onProgress = (now: object): void => void Object.assign(progress, now);
    const run = async (): Promise<number> => {
      if (ids.length === 0) return 0;
      return verb === 'replay' ? index.replay(ids, { body, onProgress }) : index.discard(ids, { onProgress });
    };

    const who = `Dashboard user ${quote(user)}`;
    const what = (count: number): string => `${counted(count, 'dead letter')} of ${quote(this.source.name)}`;
    const edit = body === undefined ? '' : ' with an edited body';
    const named = ids.slice(0, DASHBOARD.idsLogged).map(quote).join(', ');
    log.log(
      `${who} asked to ${verb} ${what(ids.length)}${edit}: ${named}${ids.length > DASHBOARD.idsLogged ? ', …' : ''}`,
    );
    try {
      const done = await this.indexes.whileReading(this.source, run);
      log.log(`${who} ${verb}ed ${what(done)}${edit}.`);
      const mark = randomUUID();
      scan.marks.push(mark);
      // If some were gone, someone else has been at work, and the index may be wrong about others too.
      if (done < ids.length) this.indexes.drop(this.source.name);
      else this.indexes.dropUnless(this.source.name, scan);
      return { done, asked: ids.length, mark };
    } catch (error) {
      // What is wrong with an edit may be told by quoting it.
      const reason =
        error instanceof ConfigurationError && edit ? 'The edit was refused.' : printable(messageOf(error));
      log.warn(`${who} failed to ${verb} ${what(ids.length)}. ${reason}`);
      throw error;
    }
  }

  private async resolve(selection: Action['selection']): Promise<{ scan: Scan; ids: string[] }> {
    if ('ids' in selection) return { scan: await this.scanWith(selection.ids), ids: [...new Set(selection.ids)] };
    const { total, digest } = selection.matches;
    const query = queryOf(selection.filters);
    // Letters that have died since the person looked come last, and are left alone.
    const idsIn = ({ index }: Scan): string[] => index.ids(query).slice(0, total);
    const scan = await this.scan((each) => digestOf(idsIn(each)) === digest);
    const ids = idsIn(scan);
    if (digestOf(ids) === digest) return { scan, ids };
    throw new HttpError(
      409,
      'These dead letters have changed since you listed them, so nothing was done. Check the list and try again.',
    );
  }

  private scanWith(ids: string[]): Promise<Scan> {
    const wanted = new Set(ids);
    return this.scan(({ index }) => index.ids().filter((id) => wanted.has(id)).length === wanted.size);
  }

  private scan(isUsable: (scan: Scan) => boolean): Promise<Scan> {
    return this.indexes.get(this.source, (scan) => this.isCurrent(scan) && isUsable(scan), this.tracker);
  }
}
