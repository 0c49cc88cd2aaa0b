import { render } from 'preact';
import { useEffect } from 'preact/hooks';
import type { Session } from '../api.js';
import { call } from './client.js';
import { number } from './format.js';
import { useLive, useLoading, type Live } from './hooks.js';
import { Icon, type IconName } from './icon.js';
import { LetterView } from './letters/letter-view.js';
import { QueueView } from './letters/queue-view.js';
import { SourcesView, totalOf } from './letters/sources-view.js';
import { OverviewView } from './overview/overview-view.js';
import { Failure, Notice, Skeleton } from './parts.js';
import { linkTo, useRoute, type Route, type View } from './route.js';
import { load, save } from './storage.js';
import { TopologyView } from './topology/topology-view.js';

const TABS: [View, string, IconName][] = [
  ['overview', 'Overview', 'overview'],
  ['topology', 'Topology', 'topology'],
  ['dead-letters', 'Dead letters', 'letter'],
];

const root = document.documentElement;

function switchTheme(): void {
  const isDark = root.dataset.theme
    ? root.dataset.theme === 'dark'
    : matchMedia('(prefers-color-scheme: dark)').matches;
  save('theme', (root.dataset.theme = isDark ? 'light' : 'dark'));
}

interface Scene {
  session: Session;
  connection: string;
  route: Route;
  live: Live;
}

function TopBar({ session, connection, route, live }: Scene) {
  const current = route.view === 'letter' ? 'dead-letters' : route.view;
  const deadLetters = live.figures ? totalOf(live.figures) : 0;
  return (
    <header class="top">
      <a class="brand" href={linkTo('overview')}>
        <Icon name="logo" />
        Warren
      </a>
      <nav aria-label="Views">
        {TABS.map(([view, label, icon]) => (
          <a href={linkTo(view)} aria-current={view === current ? 'page' : undefined}>
            <Icon name={icon} />
            {label}
            {view === 'dead-letters' && deadLetters > 0 && <span class="badge warning">{number(deadLetters)}</span>}
          </a>
        ))}
      </nav>
      <div class="tools">
        {session.connections.length > 1 && (
          <select
            aria-label="Connection"
            value={connection}
            onChange={({ currentTarget }) => location.assign(linkTo(current, { connection: currentTarget.value }))}
          >
            {session.connections.map((name) => (
              <option value={name}>{name || 'Default connection'}</option>
            ))}
          </select>
        )}
        <span class={`pulse ${live.trouble ? 'problem' : live.figures ? 'good' : ''}`}>
          {live.trouble ? 'Offline' : live.figures ? 'Live' : 'Connecting'}
        </span>
        <span class="user">{session.user}</span>
        {!session.canWrite && <span class="badge">Read-only</span>}
        <button class="quiet" aria-label="Switch between light and dark" onClick={switchTheme}>
          <Icon name="theme" />
        </button>
      </div>
    </header>
  );
}

function CurrentView({ session: { canWrite }, connection, route: { view, params }, live }: Scene) {
  const { queue, id = '' } = params;
  if (view === 'overview') return <OverviewView live={live} />;
  if (view === 'topology') return <TopologyView connection={connection} live={live} />;
  if (queue === undefined) return <SourcesView live={live} />;
  const common = { place: { connection, queue }, params, live, canWrite };
  return view === 'letter' ? <LetterView key={id} {...common} /> : <QueueView key={queue} {...common} />;
}

function Connected(props: Omit<Scene, 'live'>) {
  const live = useLive(props.connection);
  const { view, params } = props.route;
  useEffect(() => scrollTo(0, 0), [view, params.queue, params.id, params.offset]);
  return (
    <>
      <TopBar {...props} live={live} />
      <main class={live.trouble && 'is-stale'}>
        {live.trouble && (
          <Notice tone="problem">
            <strong>{live.trouble.title}.</strong> {live.trouble.detail}{' '}
            {live.figures && 'These are the last known figures.'} The page keeps trying.
          </Notice>
        )}
        <CurrentView {...props} live={live} />
      </main>
    </>
  );
}

function App() {
  const route = useRoute();
  const { value: session, error, reload } = useLoading((options) => call('session', {}, options), '');
  if (!session)
    return (
      <main>{error ? <Failure title="The dashboard cannot start" error={error} retry={reload} /> : <Skeleton />}</main>
    );
  const connection = route.params.connection ?? session.connections[0] ?? '';
  return <Connected key={connection} session={session} connection={connection} route={route} />;
}

root.dataset.theme = load('theme') ?? '';
render(<App />, document.body.appendChild(document.createElement('div')));
