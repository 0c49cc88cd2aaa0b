import { useState } from 'preact/hooks';
import type { Filters } from '../../api.js';
import type { Params, Result } from '../client.js';
import { counted, number } from '../format.js';
import { Icon } from '../icon.js';
import { Time } from '../parts.js';
import { linkTo } from '../route.js';
import type { Proposal } from './action-dialog.js';

interface Props {
  list: Result<'letters'>;
  filters: Filters;
  params: Params;
  /** Absent for a person who may only read. */
  propose?: (proposal: Proposal) => void;
  /** The list is about to be replaced. */
  isBusy: boolean;
}

function describe({ group, ...search }: Filters, { groups, scan }: Result<'letters'>): string {
  const cause = groups.find(({ id }) => id === group)?.error;
  const terms = Object.entries(search).map(([name, value]) => `${name}: ${value}`);
  const all = scan.isCapped ? `The oldest ${number(scan.indexed)}, of every cause` : 'Every cause';
  return [cause ?? all, ...terms].join('\n');
}

function Pager({ list: { offset, pageSize, letters, matches }, params }: Pick<Props, 'list' | 'params'>) {
  const go = (to: number) => () =>
    location.assign(linkTo('dead-letters', { ...params, offset: to > 0 ? String(to) : '' }));
  const last = Math.floor((matches.total - 1) / pageSize) * pageSize;
  return (
    <footer>
      <span class="muted grow">
        {number(offset + 1)}–{number(offset + letters.length)} of {number(matches.total)}, oldest first
      </span>
      {last > 0 && (
        <nav class="buttons" aria-label="Pages">
          <button disabled={offset === 0} onClick={go(0)}>
            Oldest
          </button>
          <button disabled={offset === 0} onClick={go(offset - pageSize)} aria-label="Previous page">
            <Icon name="previous" />
          </button>
          <button disabled={offset >= last} onClick={go(offset + pageSize)} aria-label="Next page">
            <Icon name="next" />
          </button>
          <button disabled={offset >= last} onClick={go(last)}>
            Newest
          </button>
        </nav>
      )}
    </footer>
  );
}

/** A selection lasts from page to page, for as long as the matches stay the same. */
export function LetterList({ list, filters, params, propose, isBusy }: Props) {
  const { letters, matches } = list;
  const [selected, setSelected] = useState<string[]>([]);
  const select = (ids: string[], isOn: boolean): void =>
    setSelected((last) => [...last.filter((id) => !ids.includes(id)), ...(isOn ? ids : [])]);
  const onPage = letters.map(({ id }) => id);
  const isPageSelected = onPage.every((id) => selected.includes(id));
  const target =
    selected.length > 0
      ? { selection: { ids: selected }, count: selected.length }
      : { selection: { filters, matches }, count: matches.total, subject: describe(filters, list) };
  const which = selected.length > 0 ? 'selected' : `all ${number(matches.total)}`;

  return (
    <>
      <div class="toolbar">
        {propose && (
          <input
            type="checkbox"
            aria-label="Select this page"
            checked={isPageSelected}
            indeterminate={!isPageSelected && onPage.some((id) => selected.includes(id))}
            onChange={() => select(onPage, !isPageSelected)}
          />
        )}
        <strong class="grow" role="status">
          {selected.length > 0 ? `${number(selected.length)} selected` : counted(matches.total, 'dead letter')}
        </strong>
        {propose && (
          <div class="buttons">
            <button class="risky" disabled={isBusy} onClick={() => propose({ verb: 'discard', ...target })}>
              <Icon name="discard" />
              Discard {which}
            </button>
            <button class="primary" disabled={isBusy} onClick={() => propose({ verb: 'replay', ...target })}>
              <Icon name="replay" />
              Replay {which}
            </button>
          </div>
        )}
      </div>
      <ul class="letters" aria-label="Dead letters" aria-busy={isBusy}>
        {letters.map(({ id, error, preview, time, routingKey, attempts }) => (
          <li key={id}>
            {propose && (
              <input
                type="checkbox"
                aria-label={`Select ${error}`}
                checked={selected.includes(id)}
                onChange={({ currentTarget }) => select([id], currentTarget.checked)}
              />
            )}
            <a href={linkTo('letter', { ...params, id })}>
              <span class="name">{error}</span>
              <Time time={time} />
              <code>{preview}</code>
              <small>
                {routingKey}
                {attempts ? ` · ${counted(attempts, 'attempt')}` : ''}
              </small>
            </a>
          </li>
        ))}
      </ul>
      <Pager list={list} params={params} />
    </>
  );
}
