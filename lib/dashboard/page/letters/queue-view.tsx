import { useState } from 'preact/hooks';
import type { Filters } from '../../api.js';
import type { Params, Result } from '../client.js';
import { ago, bytes, counted, number } from '../format.js';
import { useLoading, type Live } from '../hooks.js';
import { Icon } from '../icon.js';
import { Card, Empty, Failure, Heading, Notice, ProgressBar, Skeleton, Time } from '../parts.js';
import { linkTo } from '../route.js';
import { ActionDialog, type Proposal } from './action-dialog.js';
import { noteChange, read, type Place } from './changes.js';
import { LetterList } from './letter-list.js';
import { SearchForm } from './search-form.js';

export interface LetterProps {
  place: Place;
  params: Params;
  live: Live;
  canWrite: boolean;
}

const FILTERS: (keyof Filters)[] = ['group', 'text', 'error', 'body', 'header', 'key', 'from', 'to'];

function Causes({ list: { groups, moreGroups, scan }, params }: { list: Result<'letters'>; params: Params }) {
  const link = (group?: string) => ({
    href: linkTo('dead-letters', { ...params, group, offset: undefined }),
    'aria-current': group === params.group,
  });
  return (
    <Card title="Causes">
      <ul class="choices causes">
        <li>
          <a {...link()}>
            <span class="name grow">All causes</span>
            <span class="badge">{number(scan.indexed)}</span>
          </a>
        </li>
        {groups.map(({ id, error, count, newest }) => (
          <li key={id}>
            <a {...link(id)}>
              <span class="grow">
                <span class="name" title={error}>
                  {error}
                </span>
                <small>
                  Last seen <Time time={newest} />
                </small>
              </span>
              <span class="badge">{number(count)}</span>
            </a>
          </li>
        ))}
      </ul>
      {moreGroups > 0 && <footer class="muted">Search by error to find {counted(moreGroups, 'smaller cause')}.</footer>}
    </Card>
  );
}

/** The dead letters of one queue. */
export function QueueView({ place, params, live, canWrite }: LetterProps) {
  const { queue } = place;
  const filters: Filters = Object.fromEntries(FILTERS.flatMap((name) => (params[name] ? [[name, params[name]]] : [])));
  const query = { ...filters, offset: params.offset };
  const loading = useLoading(
    (options) => read('letters', place, query, options),
    JSON.stringify(query),
    live.trouble?.title,
  );
  const { value: list, error, progress, isLoading, reload } = loading;
  const [proposal, propose] = useState<Proposal>();
  const source = live.figures?.letterSources.find(({ name }) => name === queue);
  const arrived = list && source && !source.isShared ? (source.count ?? 0) - list.scan.total : 0;
  const hasArrivals = arrived > 0 && list !== undefined && Date.now() - list.scannedAt > 4000 && !proposal;

  const rescan = (): void => {
    noteChange(place);
    reload();
  };
  const search = (next: Filters): void => location.assign(linkTo('dead-letters', { queue, ...next }));
  const closeDialog = (outcome?: string): void => {
    propose(undefined);
    // The button that opened the dialog may be about to go.
    if (outcome) document.querySelector('h1')?.focus({ preventScroll: true });
    if (outcome === 'done' && 'filters' in (proposal?.selection ?? {}) && Object.keys(filters).length > 0) search({});
    else if (outcome) reload();
  };

  const lead =
    list && !progress && `${counted(list.scan.total, 'dead letter')}, read ${ago(Date.now() - list.scannedAt)}.`;
  const isShown = list && error === undefined && !progress;
  return (
    <>
      <Heading title={queue} trail={[['Dead letters', linkTo('dead-letters')]]} lead={lead}>
        <button onClick={rescan} disabled={Boolean(progress)}>
          <Icon name="refresh" />
          Refresh
          {hasArrivals && <span class="badge accent">{number(arrived)} new</span>}
        </button>
      </Heading>
      {error !== undefined && <Failure title="The dead letters cannot be read" error={error} retry={reload} />}
      {progress && (
        <div class="card">
          <ProgressBar progress={progress} label="Reading the dead letters" />
        </div>
      )}
      {!list && !progress && error === undefined && <Skeleton />}
      {isShown && list.scan.isCapped && (
        <Notice tone="warning">
          Only the oldest {number(list.scan.indexed)} of {number(list.scan.total)} are shown, searched and acted on.
          Deal with these, and refresh to see the rest.
        </Notice>
      )}
      {isShown && list.searchedBodyBytes !== undefined && (
        <Notice>Only the first {bytes(list.searchedBodyBytes)} of longer bodies were searched.</Notice>
      )}
      {isShown && list.scan.total === 0 && (
        <div class="card">
          <Empty icon="check" title="No dead letters">
            <p>A message of this queue that fails its last attempt will wait here, with its error.</p>
          </Empty>
        </div>
      )}
      {isShown && list.scan.total > 0 && (
        <div class="split">
          <Causes list={list} params={params} />
          <section class="card" aria-label="Letters">
            <SearchForm filters={filters} onSearch={search} />
            {list.matches.total > 0 ? (
              <LetterList
                key={list.matches.digest}
                list={list}
                filters={filters}
                params={params}
                isBusy={isLoading}
                propose={canWrite ? propose : undefined}
              />
            ) : (
              <Empty icon="search" title="Nothing matches">
                <p>No dead letter passes every filter.</p>
                <button onClick={() => search({})}>Clear the filters</button>
              </Empty>
            )}
          </section>
        </div>
      )}
      {proposal && <ActionDialog place={place} proposal={proposal} onClose={closeDialog} />}
    </>
  );
}
