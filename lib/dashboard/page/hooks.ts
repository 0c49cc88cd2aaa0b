import { useEffect, useState } from 'preact/hooks';
import type { Figures, Json, Progress } from '../api.js';
import { call, messageOf } from './client.js';

export const POLL_EVERY = 2000;
export const SAMPLES = 60;
const REQUEST_TIMEOUT = 10_000;

export interface Loading<T> {
  /** While a new value loads, this is still the one before. */
  value?: T;
  error?: string;
  progress?: Progress;
  isLoading: boolean;
  reload(): void;
}

type Loader<T> = (options: { signal: AbortSignal; onProgress(progress: Progress): void }) => Promise<T>;

/** Loads whenever `key` changes. After a failure it also loads when `retryKey` changes. */
export function useLoading<T>(load: Loader<T>, key: string, retryKey?: unknown): Loading<T> {
  const [round, setRound] = useState(0);
  const request = `${round} ${key}`;
  const [state, setState] = useState<Pick<Loading<T>, 'value' | 'error' | 'progress'> & { answered?: string }>({});
  const reload = (): void => setRound((last) => last + 1);
  useEffect(() => {
    const stop = new AbortController();
    const { signal } = stop;
    const update = (next: typeof state): void => {
      if (!signal.aborted) setState(({ value }) => ({ value, ...next }));
    };
    load({ signal, onProgress: (progress) => update({ progress }) }).then(
      (value) => update({ value, answered: request }),
      (error: unknown) => update({ error: messageOf(error), answered: request }),
    );
    return () => stop.abort();
  }, [request]);
  useEffect(() => void (state.error !== undefined && reload()), [retryKey]);
  const isLoading = state.answered !== request;
  return { ...state, error: isLoading ? undefined : state.error, isLoading, reload };
}

export interface Live {
  /** The last that could be had. */
  figures?: Json<Figures>;
  history: Json<Figures>[];
  trouble?: { title: string; detail: string };
}

/** Keeps the figures current while the page is in view. */
export function useLive(connection: string): Live {
  const [live, setLive] = useState<Live>({ history: [] });
  useEffect(() => {
    let isOver = false;
    let timer: ReturnType<typeof setTimeout>;
    const look = async (): Promise<(last: Live) => Live> => {
      try {
        const { figures, outage } = await call(
          'overview',
          { connection },
          { signal: AbortSignal.timeout(REQUEST_TIMEOUT) },
        );
        if (!figures)
          return (last) => ({ ...last, trouble: { title: 'The broker cannot be reached', detail: outage } });
        return ({ history }) => ({ figures, history: [...history.slice(1 - SAMPLES), figures] });
      } catch (error) {
        return (last) => ({ ...last, trouble: { title: 'The figures cannot be loaded', detail: messageOf(error) } });
      }
    };
    const poll = async (isFirst = false): Promise<void> => {
      // A chart must not join the two sides of a gap.
      const update = document.hidden && !isFirst ? (last: Live) => ({ ...last, history: [] }) : await look();
      if (isOver) return;
      setLive(update);
      timer = setTimeout(() => void poll(), POLL_EVERY);
    };
    void poll(true);
    return () => {
      isOver = true;
      clearTimeout(timer);
    };
  }, [connection]);
  return live;
}
