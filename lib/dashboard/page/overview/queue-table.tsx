import { useState } from 'preact/hooks';
import type { Figures, QueueRow } from '../../api.js';
import { counted, number } from '../format.js';
import { Icon } from '../icon.js';
import { Card, Empty } from '../parts.js';
import { linkTo } from '../route.js';
import { Sparkline } from './sparkline.js';

/** A virtual host may have thousands. */
const MOST_ROWS = 200;

function Row({ queue, backlog, hasUnacked }: { queue: QueueRow; backlog: number[]; hasUnacked: boolean }) {
  const { name, missing, ready, unacked, consumers, deadLetters, expectsConsumer, notes } = queue;
  return (
    <tr>
      <th scope="row">
        <span class="name">{name}</span>
        {missing && <span class="badge problem">Missing</span>}
        {!missing && consumers === 0 && (expectsConsumer || Boolean(ready)) && (
          <span class="badge problem">No consumer</span>
        )}
        {notes.map(({ label, detail, tone, isLocal }) => (
          <span class={`badge ${tone}`} title={detail}>
            {label}
            {isLocal && ' here'}
          </span>
        ))}
      </th>
      <td class="chart">{ready !== null && <Sparkline values={backlog} />}</td>
      <td data-label="Backlog" class={ready ? '' : 'muted'}>
        {number(ready)}
      </td>
      {hasUnacked && <td data-label="In progress">{number(unacked)}</td>}
      <td data-label="Consumers">{number(consumers)}</td>
      <td data-label="Dead letters" class="muted">
        {deadLetters ? (
          <a
            class="badge warning"
            href={linkTo('dead-letters', { queue: name })}
            aria-label={`${counted(deadLetters, 'dead letter')} of ${name}`}
          >
            {number(deadLetters)}
          </a>
        ) : (
          number(deadLetters)
        )}
      </td>
    </tr>
  );
}

export function QueueTable({ figures, history }: { figures: Figures; history: Figures[] }) {
  const [text, setText] = useState('');
  const troubled = figures.problems.map(({ queue }) => queue);
  const rankOf = ({ name }: QueueRow): number => (troubled.includes(name) ? troubled.indexOf(name) : troubled.length);
  const queues = figures.queues
    .filter(({ name }) => name.toLowerCase().includes(text.toLowerCase()))
    .sort((one, other) => rankOf(one) - rankOf(other));
  const backlogs = history.map((past) => new Map(past.queues.map(({ name, ready }) => [name, ready])));
  const hasUnacked = figures.scope === 'virtual host';
  const filter = (
    <label class="search">
      <Icon name="search" />
      <input
        type="search"
        placeholder="Filter queues"
        aria-label="Filter queues"
        value={text}
        onInput={({ currentTarget }) => setText(currentTarget.value)}
      />
    </label>
  );
  return (
    <Card title="Queues" aside={filter}>
      {queues.length === 0 ? (
        <Empty icon="search" title={text ? 'No queue has such a name' : 'No queues yet'}>
          {!text && <p>A queue appears here once a handler or the module declares it.</p>}
        </Empty>
      ) : (
        <table class="queues">
          <thead>
            <tr>
              <th scope="col">Queue</th>
              <th scope="col" class="chart">
                Trend
              </th>
              <th scope="col">Backlog</th>
              {hasUnacked && <th scope="col">In progress</th>}
              <th scope="col">Consumers</th>
              <th scope="col">Dead letters</th>
            </tr>
          </thead>
          <tbody>
            {queues.slice(0, MOST_ROWS).map((queue) => (
              <Row
                key={queue.name}
                queue={queue}
                hasUnacked={hasUnacked}
                backlog={backlogs.map((past) => past.get(queue.name) ?? 0)}
              />
            ))}
          </tbody>
        </table>
      )}
      {queues.length > MOST_ROWS && (
        <footer class="muted">{counted(queues.length - MOST_ROWS, 'more queue')}. Use the filter to find one.</footer>
      )}
    </Card>
  );
}
