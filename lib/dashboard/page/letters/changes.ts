// The browser remembers when it last changed a queue, so that no instance behind a load balancer shows it an older index.
import type { Action, ScanStatus } from '../../api.js';
import { call, type Params, type Result } from '../client.js';
import { load, save } from '../storage.js';

/** The queue that the letters left. */
export type Place = { connection: string; queue: string };

type Options = Parameters<typeof call>[2];

const MOST_MARKS = 10;

const keyOf = ({ connection, queue }: Place): string => `changed:${JSON.stringify([connection, queue])}`;

function lastChange(place: Place): { at: number; marks: string[] } | undefined {
  const [at, ...marks] = load(keyOf(place))?.split(',') ?? [];
  return at === undefined ? undefined : { at: Number(at), marks };
}

export function noteChange(place: Place, marks: string[] = [], at = Date.now()): void {
  save(keyOf(place), [at, ...[...new Set(marks)].slice(-MOST_MARKS)].join());
}

function paramsOf(place: Place): Params {
  const change = lastChange(place);
  return { ...place, ...(change && { ago: String(Math.max(0, Date.now() - change.at)), marks: change.marks.join() }) };
}

export type Timed<Value> = Value & { scannedAt: number };

export async function read<Name extends 'letters' | 'letter'>(
  api: Name,
  place: Place,
  params: Params,
  options: Options,
): Promise<Timed<Result<Name>>> {
  const before = lastChange(place);
  const result = await call(api, { ...params, ...paramsOf(place) }, options);
  const { mark, age } = (result as { scan: ScanStatus }).scan;
  const now = lastChange(place);
  if (now && now.at === before?.at) noteChange(place, [...now.marks, mark], now.at);
  return { ...result, scannedAt: Date.now() - age };
}

export async function act(place: Place, body: Action, options: Options): Promise<Result<'action'>> {
  const params = paramsOf(place);
  // Also beforehand, in case the tab is closed.
  noteChange(place);
  try {
    const result = await call('action', params, { ...options, body });
    noteChange(place, [result.mark]);
    return result;
  } catch (error) {
    noteChange(place);
    throw error;
  }
}
