// How far the groups of streams have read. Any process can ask, whether or not an instance of the group runs.
import type { Connector } from '../../connection/connector.js';
import { readState } from '../../consuming/lock/state-queues.js';
import { isPosition, lagOf, type Position, type StreamGap } from '../../consuming/stream/position.js';
import { endOf } from '../../consuming/stream/probe.js';
import type { GeneratedNames } from '../../message/stored-format.js';
import { STREAMS } from '../../util/tuning/streams.js';

export interface GroupProgress {
  stream: string;
  /** The messages of the stream that the group has yet to finish or pass over. */
  lag: number;
  /** The latest one, for a day. */
  gap?: StreamGap;
}

export const ifRecent = (gap: StreamGap | undefined, now: number): StreamGap | undefined =>
  gap && now - Date.parse(gap.time) < STREAMS.gapShownFor ? gap : undefined;

export async function progressAt(connector: Connector, position: Position): Promise<GroupProgress> {
  const { stream } = position;
  const gap = ifRecent(position.gap, connector.clock.now());
  return { stream, lag: lagOf(position, await endOf(connector, stream)), ...(gap && { gap }) };
}

/** Resolves to nothing for a group that has never read. */
export async function progressOf(
  connector: Connector,
  names: GeneratedNames,
  group: string,
): Promise<GroupProgress | undefined> {
  const { state } = (await readState(connector, names, group)) ?? {};
  return isPosition(state) ? progressAt(connector, state) : undefined;
}
