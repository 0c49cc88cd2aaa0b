// The pieces that every view is made of.
import type { ComponentChildren } from 'preact';
import { useEffect, useRef } from 'preact/hooks';
import type { Progress } from '../api.js';
import { ago, dateTime, number } from './format.js';
import { Icon, type IconName } from './icon.js';

interface Titled {
  title: string;
  children?: ComponentChildren;
}

/** It takes the focus, so that a keyboard or a screen reader goes on from the top of a new view. */
export function Heading({
  title,
  lead,
  trail,
  children,
}: Titled & { lead?: ComponentChildren; trail?: [string, string][] }) {
  const heading = useRef<HTMLHeadingElement>(null);
  useEffect(() => {
    document.title = `${title.slice(0, 80)} · Warren`;
    if (!document.querySelector('dialog[open]')) heading.current?.focus({ preventScroll: true });
  }, [title]);
  return (
    <header class="heading">
      <div>
        {trail && (
          <nav class="trail" aria-label="Breadcrumb">
            {trail.map(([label, href]) => (
              <>
                <a href={href}>{label}</a>
                <Icon name="next" />
              </>
            ))}
          </nav>
        )}
        <h1 ref={heading} tabIndex={-1}>
          {title}
        </h1>
        {lead && <p class="muted">{lead}</p>}
      </div>
      <div class="buttons">{children}</div>
    </header>
  );
}

export const Card = ({ title, aside, children }: Titled & { aside?: ComponentChildren }) => (
  <section class="card" aria-label={title}>
    <header>
      <h2>{title}</h2>
      {aside}
    </header>
    {children}
  </section>
);

export const Empty = ({ title, icon, children }: Titled & { icon: IconName }) => (
  <div class={`empty ${icon}`}>
    <span class="emblem">
      <Icon name={icon} />
    </span>
    <h2>{title}</h2>
    {children}
  </div>
);

export const Failure = ({ title, error, retry }: { title: string; error: string; retry(): void }) => (
  <div class="card" role="alert">
    <Empty title={title} icon="alert">
      <p>{error}</p>
      <button onClick={retry}>Try again</button>
    </Empty>
  </div>
);

export const Notice = ({ tone = 'neutral', children }: { tone?: string; children: ComponentChildren }) => (
  <div class={`notice ${tone}`} role={tone === 'problem' ? 'alert' : 'status'}>
    <Icon name={tone === 'neutral' ? 'info' : 'alert'} />
    <p>{children}</p>
  </div>
);

export function ProgressBar({
  progress,
  label,
  verb = 'Read',
}: {
  progress?: Pick<Progress, 'seen' | 'total'>;
  label: string;
  verb?: string;
}) {
  const { seen = 0, total = 0 } = progress ?? {};
  const waiting = progress ? 'Waiting for the queue. Someone else may be reading it.' : '';
  return (
    <div class="progress" role="status">
      <strong>{label}</strong>
      {total > 0 ? <progress value={seen} max={total} aria-label={label} /> : <progress aria-label={label} />}
      <span class="muted">{total > 0 ? `${verb} ${number(seen)} of ${number(total)}` : waiting}</span>
    </div>
  );
}

export const Skeleton = () => (
  <div class="card skeleton" role="status" aria-label="Loading">
    <i />
    <i />
    <i />
    <i />
  </div>
);

export const Time = ({ time }: { time?: string }) =>
  time ? (
    <time dateTime={time} title={dateTime(time)}>
      {ago(Date.now() - Date.parse(time))}
    </time>
  ) : (
    <>unknown</>
  );

export const Facts = ({ facts }: { facts: [string, ComponentChildren][] }) => (
  <dl class="facts">
    {facts
      .filter(([, value]) => value !== undefined)
      .map(([name, value]) => (
        <div>
          <dt>{name}</dt>
          <dd>{value}</dd>
        </div>
      ))}
  </dl>
);
