import type { Figures } from '../../api.js';
import { counted, duration, number, sum } from '../format.js';
import type { Live } from '../hooks.js';
import { Icon } from '../icon.js';
import { totalOf } from '../letters/sources-view.js';
import { Card, Facts, Heading, Skeleton } from '../parts.js';
import { linkTo } from '../route.js';
import { QueueTable } from './queue-table.js';
import { Sparkline } from './sparkline.js';

interface Tile {
  label: string;
  tone?: string;
  /** A tile with no value is left out. */
  value(figures: Figures): number | undefined;
  caption(figures: Figures): string;
}

const TILES: Tile[] = [
  {
    label: 'Backlog',
    value: ({ queues }) => sum(queues.map(({ ready }) => ready)),
    caption: ({ queues }) => `waiting in ${counted(queues.length, 'queue')}`,
  },
  { label: 'Dead letters', tone: 'warning', value: totalOf, caption: () => 'waiting for a person' },
  {
    label: 'Delayed',
    value: ({ namespaces }) => sum(namespaces.map(({ waiting }) => waiting)),
    caption: ({ namespaces }) => {
      const due = sum(namespaces.map(({ due }) => due));
      return due > 0 ? `and ${number(due)} due now` : 'including retries';
    },
  },
  {
    label: 'Outbox',
    value: ({ outbox }) => outbox && outbox.backlog + outbox.stuck,
    caption: ({ outbox }) => (outbox?.backlog ? `oldest due for ${duration(outbox.age)}` : 'not yet sent'),
  },
];

const MOST_PROBLEMS = 20;

/** The server quotes names, as a terminal needs. Here they are set apart by their weight. */
const withNames = (text: string) =>
  text
    .split(/"((?:[^"\\]|\\.)*)"/)
    .map((piece, index) => (index % 2 === 1 ? <strong class="name">{piece}</strong> : piece));

function Attention({ figures: { problems, letterSources } }: { figures: Figures }) {
  if (problems.length === 0)
    return (
      <div class="notice good all-clear">
        <Icon name="check" />
        <p>
          <strong>Nothing needs attention.</strong>
        </p>
      </div>
    );
  return (
    <Card title="Needs attention" aside={<span class="badge">{problems.length}</span>}>
      <ul class="rows">
        {problems.slice(0, MOST_PROBLEMS).map(({ kind, text, queue, isLocal }) => (
          <li key={`${kind} ${queue} ${text.replace(/\d+/g, '')}`}>
            <span class={`emblem ${kind === 'stalled' ? 'problem' : 'warning'}`}>
              <Icon name={kind === 'stalled' ? 'alert' : 'letter'} />
            </span>
            <p>
              {withNames(text)} {isLocal && <span class="badge">This instance</span>}
            </p>
            {kind === 'dead-letters' && letterSources.some(({ name }) => name === queue) && (
              <a href={linkTo('dead-letters', { queue })} aria-label={`Review the dead letters of ${queue}`}>
                Review
                <Icon name="next" />
              </a>
            )}
          </li>
        ))}
      </ul>
      {problems.length > MOST_PROBLEMS && (
        <footer class="muted">And {number(problems.length - MOST_PROBLEMS)} more.</footer>
      )}
    </Card>
  );
}

function Instance({ figures: { instance, queues } }: { figures: Figures }) {
  if (!instance)
    return (
      <p class="muted">
        Breakers and waiting keys are known only inside a running application. Mount the dashboard there to see them.
      </p>
    );
  const notes = queues.flatMap(({ name, notes }) =>
    notes.filter(({ isLocal }) => isLocal).map(({ detail }): [string, string] => [name, detail]),
  );
  const relay =
    instance.oldestDue > 0 ? `Relaying. The oldest has been due for ${duration(instance.oldestDue)}.` : 'Relaying';
  return (
    <Card
      title="This instance"
      aside={<span class="muted">From the host “{instance.name}” alone. Other instances may differ.</span>}
    >
      <Facts
        facts={[
          ['Consumes', counted(instance.consumes, 'queue')],
          ['Delayed messages', instance.isRelaying ? relay : 'Not relaying'],
          ['Breakers and keys', notes.length === 0 ? 'No breaker is open, and no key waits.' : undefined],
          ...notes,
        ]}
      />
    </Card>
  );
}

export function OverviewView({ live: { figures, history, trouble } }: { live: Live }) {
  const scope = figures?.scope === 'virtual host' ? 'Every queue of the virtual host' : "This application's queues";
  return (
    <>
      <Heading title="Overview" lead={`${scope}, counted by the broker over all instances.`} />
      {figures ? (
        <>
          <Attention figures={figures} />
          <div class="tiles">
            {TILES.filter(({ value }) => value(figures) !== undefined).map(({ label, tone, value, caption }) => (
              <section class="card tile" aria-label={label}>
                <h2>{label}</h2>
                <strong>{number(value(figures))}</strong>
                <span class="muted">{caption(figures)}</span>
                <Sparkline tone={tone} values={history.map((past) => value(past) ?? 0)} />
              </section>
            ))}
          </div>
          <QueueTable figures={figures} history={history} />
          <Instance figures={figures} />
        </>
      ) : (
        !trouble && <Skeleton />
      )}
    </>
  );
}
