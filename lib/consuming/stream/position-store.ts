import type { StateHolder, StateLock } from '../lock/state-lock.js';
import type { Position } from './position.js';

/** Says when it is a reader's turn, and keeps its position. For a group, that is a `StateLock`. */
export type PositionStore = Pick<
  StateLock<Position>,
  'isInLine' | 'problem' | 'mayWork' | 'whenMayWork' | 'join' | 'save' | 'release' | 'close'
>;

/** For a reader without a group. It is always its turn, and its position ends with the process. */
export class OwnPosition implements PositionStore {
  readonly isInLine = true;
  readonly problem = undefined;
  readonly mayWork = true;
  private position?: Position;

  constructor(private readonly holder: StateHolder) {}

  join(): Promise<void> {
    return Promise.resolve(this.holder.acquired(this.position));
  }

  whenMayWork(): Promise<boolean> {
    return Promise.resolve(true);
  }

  save(position: Position): Promise<boolean> {
    this.position = position;
    return Promise.resolve(true);
  }

  async release(): Promise<void> {}

  async close(): Promise<void> {}
}
