import { useMemo, useState } from 'preact/hooks';
import type { Result } from '../client.js';
import { bytes, dateTime, number } from '../format.js';
import { useLoading } from '../hooks.js';
import { Icon } from '../icon.js';
import { Card, Empty, Facts, Failure, Heading, Notice, ProgressBar, Skeleton, Time } from '../parts.js';
import { linkTo } from '../route.js';
import { ActionDialog, type Proposal } from './action-dialog.js';
import { read } from './changes.js';
import { colour, indent } from './json.js';
import type { LetterProps } from './queue-view.js';

type Letter = NonNullable<Result<'letter'>['letter']>;

/** Colours take an element for each word, which a long text cannot afford. */
const MOST_COLOURED = 30_000;

const REASONS = {
  rejected: 'Its handler failed, or it could not be read',
  expired: 'It expired in the queue',
  maxlen: 'The queue was full',
  delivery_limit: 'It was delivered too many times',
  unroutable: 'No queue would take it',
};

function formatted({ format, text }: Letter['body']): string {
  if (format === 'binary')
    return (text.replace(/\s/g, '').match(/.{1,32}/g) ?? []).map((line) => line.replace(/..(?!$)/g, '$& ')).join('\n');
  return format === 'json' ? indent(text) : text;
}

function Body({ body }: Pick<Letter, 'body'>) {
  const content = useMemo(() => {
    const text = formatted(body);
    if (body.format !== 'json' || text.length > MOST_COLOURED) return text;
    return colour(text).map(([piece, kind]) => (kind ? <span class={kind}>{piece}</span> : piece));
  }, [body]);
  return <pre tabIndex={0}>{body.text === '' ? <span class="muted">The body is empty.</span> : content}</pre>;
}

function Details({ letter }: { letter: Letter }) {
  const { deadLetter: death, time, headers } = letter;
  const properties = Object.entries<unknown>(letter.properties).map(([name, value]): [string, string] => [
    name,
    String(value),
  ]);
  return (
    <div class="stack">
      <Card title="Details">
        <Facts
          facts={[
            ['Failed', time && dateTime(time)],
            ['Reason', death && REASONS[death.reason]],
            ['Attempts', death && number(death.attempts)],
            ['Queue', death?.queue],
            ['Exchange', letter.exchange || '(default)'],
            ['Routing key', letter.routingKey],
            ['Partition key', letter.partitionKey],
          ]}
        />
      </Card>
      <Card title="Headers">
        {Object.keys(headers).length > 0 ? (
          <Facts facts={Object.entries(headers)} />
        ) : (
          <p class="muted padded">It has no headers.</p>
        )}
      </Card>
      {properties.length > 0 && (
        <Card title="Properties">
          <Facts facts={properties} />
        </Card>
      )}
    </div>
  );
}

function ErrorCard({ letter: { deadLetter, error } }: { letter: Letter }) {
  const { stack, details, cause } = deadLetter?.error ?? {};
  return (
    <Card title="Error">
      <p class="padded error-text">
        {deadLetter?.error ? `${deadLetter.error.name}: ${deadLetter.error.message}` : error}
      </p>
      {(details ?? cause) && (
        <Facts
          facts={[
            ['Caused by', cause],
            ['Details', details],
          ]}
        />
      )}
      {stack && (
        <pre tabIndex={0} class="trace" aria-label="Stack">
          {stack}
        </pre>
      )}
    </Card>
  );
}

function CopyLink({ href }: { href: string }) {
  const [isCopied, setCopied] = useState(false);
  const copy = async (): Promise<void> => {
    const url = new URL(href, location.href).href;
    try {
      await navigator.clipboard.writeText(url);
      setCopied(true);
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      prompt('Copy this link:', url);
    }
  };
  return (
    <button onClick={() => void copy()} onBlur={() => setCopied(false)} aria-live="polite">
      <Icon name={isCopied ? 'check' : 'link'} />
      {isCopied ? 'Copied' : 'Copy link'}
    </button>
  );
}

export function LetterView({ place, params, live, canWrite }: LetterProps) {
  const { id = '' } = params;
  const [whole, setWhole] = useState('');
  const { value, error, progress, reload } = useLoading(
    (options) => read('letter', place, { id, whole }, options),
    whole,
    live.trouble?.title,
  );
  const [proposal, propose] = useState<Proposal>();
  const letter = value?.letter;
  const back = linkTo('dead-letters', { ...params, id: undefined });
  const one = { selection: { ids: [id] }, count: 1 };
  const closeDialog = (outcome?: string): void => {
    propose(undefined);
    if (outcome === 'done') location.replace(back);
    else if (outcome) reload();
  };

  const actions = letter && canWrite && (
    <>
      <button class="risky" onClick={() => propose({ verb: 'discard', subject: letter.error, ...one })}>
        <Icon name="discard" />
        Discard
      </button>
      <button
        disabled={!letter.isEditable}
        onClick={() =>
          propose({ verb: 'replay', ...one, body: formatted(letter.body), isJson: letter.body.format === 'json' })
        }
      >
        <Icon name="edit" />
        Edit and replay
      </button>
      <button class="primary" onClick={() => propose({ verb: 'replay', subject: letter.error, ...one })}>
        <Icon name="replay" />
        Replay
      </button>
    </>
  );
  const trail: [string, string][] = [
    ['Dead letters', linkTo('dead-letters')],
    [place.queue, back],
  ];
  return (
    <>
      <Heading
        title={letter?.routingKey || 'Dead letter'}
        trail={trail}
        lead={
          letter?.time && (
            <>
              Failed <Time time={letter.time} />
            </>
          )
        }
      >
        {letter && <CopyLink href={linkTo('letter', { queue: place.queue, id })} />}
        {actions}
      </Heading>
      {error !== undefined && <Failure title="The dead letter cannot be read" error={error} retry={reload} />}
      {progress && (
        <div class="card">
          <ProgressBar progress={progress} label="Looking for the dead letter" />
        </div>
      )}
      {!value && !progress && error === undefined && <Skeleton />}
      {value && !letter && (
        <div class="card">
          <Empty
            icon="search"
            title={value.scan.isCapped ? 'This dead letter was not found' : 'This dead letter is gone'}
          >
            <p>
              It may have been replayed or discarded.
              {value.scan.isCapped && ` Only the oldest ${number(value.scan.indexed)} were searched.`}
            </p>
            <a href={back}>See the others</a>
          </Empty>
        </div>
      )}
      {letter?.isRedacted && (
        <Notice>Parts of this letter are hidden, so it cannot be edited. A replay sends the original.</Notice>
      )}
      {letter && (
        <div class="split reversed">
          <div class="stack">
            <ErrorCard letter={letter} />
            <Card
              title="Body"
              aside={
                <span class="muted">{`${{ json: 'JSON', text: 'Text', binary: 'Binary' }[letter.body.format]} · ${bytes(letter.size)}`}</span>
              }
            >
              <Body body={letter.body} />
              {letter.body.isTruncated && (
                <footer>
                  <span class="muted grow">
                    This is only the beginning of the body, so it cannot be edited{value.isLoaded ? '.' : ' yet.'}
                  </span>
                  {!value.isLoaded && <button onClick={() => setWhole('1')}>Load more</button>}
                </footer>
              )}
            </Card>
          </div>
          <Details letter={letter} />
        </div>
      )}
      {proposal && <ActionDialog place={place} proposal={proposal} onClose={closeDialog} />}
    </>
  );
}
