import { useMemo, useState } from 'preact/hooks';
import type { Diagram } from '../../../admin/queues/diagram.js';
import type { Figures } from '../../api.js';
import { call } from '../client.js';
import { counted, number } from '../format.js';
import { useLoading, type Live } from '../hooks.js';
import { Card, Empty, Failure, Heading, Skeleton } from '../parts.js';
import { linkTo } from '../route.js';
import { layOut, NODE_WIDTH, type PlacedNode } from './layout.js';

const shorten = (text: string, most: number): string => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

interface Look {
  title: string;
  caption: string;
  style: string;
  href?: string;
}

function lookOf({ kind, name, detail }: PlacedNode, figures?: Figures): Look {
  if (kind === 'exchange') return { title: name, caption: `${detail} exchange`, style: kind };
  if (kind === 'handler') {
    const [owner = '', ...method] = name.split('.');
    return { title: method.join('.') || owner, caption: method.length > 0 ? owner : 'handler', style: kind };
  }
  const source = figures?.letterSources.find(({ holder }) => holder === name);
  if (source) {
    const href = linkTo('dead-letters', source.isShared ? {} : { queue: source.name });
    return {
      title: name,
      caption: counted(source.count ?? 0, 'dead letter'),
      style: source.count ? 'dead' : 'dead none',
      href,
    };
  }
  const queue = figures?.queues.find((each) => each.name === name);
  const counts = queue && `${number(queue.ready)} waiting · ${detail ?? counted(queue.consumers ?? 0, 'consumer')}`;
  return { title: name, caption: queue?.missing ? 'missing' : (counts ?? detail ?? 'queue'), style: kind };
}

function Drawing({ diagram, figures }: { diagram: Diagram; figures?: Figures }) {
  const { nodes, edges, width, height } = useMemo(() => layOut(diagram), [diagram]);
  const [chosen, choose] = useState<string>();
  const near = new Set(edges.flatMap(({ from, to }) => (from === chosen || to === chosen ? [from, to] : [])));
  const dimmed = (isNear: boolean): string => (chosen !== undefined && !isNear ? 'dimmed' : '');
  const nameOf = (id: string): string | undefined => nodes.find((node) => node.id === id)?.name;
  return (
    <div class="canvas" tabIndex={0} role="group" aria-label="Diagram">
      <svg width={width} height={height}>
        {edges.map(({ from, to, kind, labels, path, x, y }) => (
          <g class={`edge ${kind} ${dimmed(from === chosen || to === chosen)}`}>
            <title>{labels.join('\n')}</title>
            <path d={path} />
            <text x={x - 12} y={y - 5}>
              {shorten(labels.join(', '), 21)}
            </text>
          </g>
        ))}
        {nodes.map((node) => {
          const { title, caption, style, href } = lookOf(node, figures);
          const targets = [...new Set(edges.filter(({ from }) => from === node.id).map(({ to }) => nameOf(to)))];
          const [enter, leave] = [() => choose(node.id), () => choose(undefined)];
          return (
            <a
              {...(href ? { href } : { role: 'img' })}
              tabIndex={0}
              aria-label={`${node.name}, ${caption}${targets.length > 0 ? `, leads to ${targets.join(', ')}` : ''}`}
              class={`node ${style} ${dimmed(near.has(node.id) || node.id === chosen)}`}
              onPointerEnter={enter}
              onPointerLeave={leave}
              onFocus={enter}
              onBlur={leave}
            >
              <title>{node.name}</title>
              <rect
                x={node.x}
                y={node.y}
                width={NODE_WIDTH}
                height={node.height}
                rx={node.kind === 'exchange' ? 26 : 8}
              />
              <text class="title" x={node.x + 18} y={node.y + node.height / 2 - 3}>
                {shorten(title, 24)}
              </text>
              <text x={node.x + 18} y={node.y + node.height / 2 + 14}>
                {shorten(caption, 30)}
              </text>
            </a>
          );
        })}
      </svg>
    </div>
  );
}

const LEGEND = { exchange: 'Exchange', queue: 'Queue', handler: 'Handler', dead: 'Dead letters' };

export function TopologyView({ connection, live }: { connection: string; live: Live }) {
  const { value, error, reload } = useLoading(
    (options) => call('topology', { connection }, options),
    '',
    live.trouble?.title,
  );
  const legend = (
    <ul class="legend">
      {Object.entries(LEGEND).map(([style, label]) => (
        <li class={style}>{label}</li>
      ))}
    </ul>
  );
  return (
    <>
      <Heading
        title="Topology"
        lead="How messages travel from exchanges through queues to handlers, and where failures go."
      />
      <p class="muted swipe">Swipe the diagram sideways to follow a route.</p>
      {error !== undefined && <Failure title="The topology cannot be loaded" error={error} retry={reload} />}
      {!value && error === undefined && <Skeleton />}
      {value && (
        <Card title="Routes" aside={legend}>
          {value.nodes.length > 0 ? (
            <Drawing diagram={value} figures={live.figures} />
          ) : (
            <Empty icon="topology" title="Nothing is declared yet">
              <p>Exchanges and queues appear here once a handler or the module declares them.</p>
            </Empty>
          )}
        </Card>
      )}
    </>
  );
}
