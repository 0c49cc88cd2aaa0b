import type { Figures } from '../../api.js';
import { number, sum } from '../format.js';
import type { Live } from '../hooks.js';
import { Icon } from '../icon.js';
import { Card, Empty, Heading, Skeleton } from '../parts.js';
import { linkTo } from '../route.js';

/** Queues may share a dead-letter queue, which counts once. */
export const totalOf = ({ letterSources }: Figures): number =>
  sum([...new Map(letterSources.map(({ holder, count }) => [holder, count])).values()]);

export function SourcesView({ live: { figures, trouble } }: { live: Live }) {
  const sources = figures?.letterSources.filter(({ count }) => count !== 0) ?? [];
  return (
    <>
      <Heading title="Dead letters" lead="Messages that failed every attempt, by the queue that they left." />
      {!figures && !trouble && <Skeleton />}
      {figures && sources.length === 0 && (
        <div class="card">
          <Empty icon="check" title="No dead letters">
            <p>A message that fails its last attempt will wait here, with its error.</p>
          </Empty>
        </div>
      )}
      {sources.length > 0 && (
        <Card title="Queues with dead letters">
          <ul class="choices">
            {sources.map(({ name, holder, count, isShared }) => (
              <li key={name}>
                <a href={linkTo('dead-letters', { queue: name })}>
                  <span class="emblem warning">
                    <Icon name="letter" />
                  </span>
                  <span class="grow">
                    <span class="name">{name}</span>
                    <small>
                      Kept in {holder}
                      {isShared && ", which may also hold other queues' letters"}
                    </small>
                  </span>
                  <span class="badge warning">{number(count)}</span>
                  <Icon name="next" />
                </a>
              </li>
            ))}
          </ul>
        </Card>
      )}
    </>
  );
}
