import { useEffect, useRef, useState } from 'preact/hooks';
import type { Action, ActionResult, Progress } from '../../api.js';
import { messageOf, Unanswered } from '../client.js';
import { counted, number } from '../format.js';
import { Icon } from '../icon.js';
import { Notice, ProgressBar } from '../parts.js';
import { act, type Place } from './changes.js';

/** An action that has yet to be confirmed. With a `body`, the person may edit that first. */
export interface Proposal extends Action {
  count: number;
  /** Which letters, in words. */
  subject?: string;
  isJson?: boolean;
}

interface Props {
  place: Place;
  proposal: Proposal;
  /** `outcome` is absent if nothing was tried. */
  onClose(outcome?: 'done' | 'failed'): void;
}

const WORDS = {
  replay: { verb: 'Replay', doing: 'Replaying', done: 'Replayed' },
  discard: { verb: 'Discard', doing: 'Discarding', done: 'Discarded' },
};

function syntaxErrorIn(json: string): string | undefined {
  try {
    JSON.parse(json);
    return undefined;
  } catch (error) {
    return `This is not valid JSON. ${messageOf(error)}`;
  }
}

function consequenceOf({ verb, count, body }: Proposal, queue: string): string {
  const they = count === 1 ? 'It' : 'They';
  if (verb === 'discard') return `${they} will be deleted for good. This cannot be undone.`;
  if (body !== undefined)
    return `The edited body replaces the original, and goes to ${queue} alone, with the same key, headers and id.`;
  return `${they} will go back to ${queue} alone${count === 1 ? '' : ', oldest first'}, with attempts reset.`;
}

/** Asks first, and then shows the action's progress and its result. */
export function ActionDialog({ place, proposal, onClose }: Props) {
  const { verb, selection, count, subject, isJson } = proposal;
  const words = WORDS[verb];
  const dialog = useRef<HTMLDialogElement>(null);
  const [body, setBody] = useState(proposal.body);
  const [state, setState] = useState<{
    isRunning?: boolean;
    progress?: Progress;
    result?: ActionResult;
    error?: string;
  }>({});
  const { isRunning, progress, result, error } = state;
  const syntaxError = isJson && body !== undefined ? syntaxErrorIn(body) : undefined;
  const close = (): void => dialog.current?.close();

  useEffect(() => dialog.current?.showModal(), []);
  useEffect(() => dialog.current?.querySelector<HTMLElement>('textarea, button')?.focus(), [isRunning]);

  const run = (): void => {
    setState({ isRunning: true });
    act(place, { verb, selection, body }, { onProgress: (now) => setState({ isRunning: true, progress: now }) }).then(
      (outcome) => setState({ result: outcome }),
      (failure: unknown) => {
        const doubt = failure instanceof Unanswered ? ' The action may have gone ahead, so check the list.' : '';
        setState({ error: messageOf(failure) + doubt });
      },
    );
  };

  const letters = counted(count, 'dead letter');
  const question = body === undefined ? `${words.verb} ${letters}?` : 'Edit and replay';
  return (
    <dialog
      ref={dialog}
      class={body !== undefined && !result ? 'wide' : ''}
      aria-labelledby="dialog-title"
      onCancel={(event) => isRunning && event.preventDefault()}
      onClose={() => onClose(result ? 'done' : (error ?? isRunning) ? 'failed' : undefined)}
    >
      <header>
        <span class={`emblem ${result ? 'good' : verb === 'discard' ? 'problem' : 'accent'}`}>
          <Icon name={result ? 'check' : verb} />
        </span>
        <h2 id="dialog-title" aria-live="polite">
          {result
            ? `${words.done} ${counted(result.done, 'dead letter')}`
            : isRunning
              ? `${words.doing} ${letters}`
              : question}
        </h2>
      </header>
      {isRunning && (
        <>
          {progress?.phase === 'acting' && progress.chosen > 0 ? (
            <ProgressBar progress={{ seen: progress.chosen, total: count }} label={words.doing} verb={words.done} />
          ) : (
            <ProgressBar progress={progress} label="Finding them in the queue" />
          )}
          <p class="muted">This goes on even if you close the page.</p>
        </>
      )}
      {result && result.done < result.asked && (
        <Notice tone="warning">{number(result.asked - result.done)} had already left the queue.</Notice>
      )}
      {result && verb === 'replay' && result.done > 0 && (
        <p class="muted">Whatever fails again will come back as a new dead letter.</p>
      )}
      {!isRunning && !result && (
        <>
          {subject && <blockquote>{subject}</blockquote>}
          <p class="muted">
            {consequenceOf(proposal, place.queue.endsWith('.parked') ? 'the original destination' : `“${place.queue}”`)}
          </p>
          {body !== undefined && (
            <textarea
              aria-label="Body"
              aria-invalid={Boolean(syntaxError)}
              rows={14}
              spellcheck={false}
              value={body}
              onInput={({ currentTarget }) => setBody(currentTarget.value)}
            />
          )}
          {(syntaxError ?? error) && <Notice tone="problem">{syntaxError ?? error}</Notice>}
        </>
      )}
      {!isRunning && (
        <footer class="buttons">
          <button class={result ? 'primary' : ''} onClick={close}>
            {result || error ? 'Close' : 'Cancel'}
          </button>
          {!result && (
            <button class={verb === 'discard' ? 'danger' : 'primary'} disabled={Boolean(syntaxError)} onClick={run}>
              {words.verb}
            </button>
          )}
        </footer>
      )}
    </dialog>
  );
}
