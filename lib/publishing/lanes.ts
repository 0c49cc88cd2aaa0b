import type { WireMessage } from '../core/message.js';

const KEPT_OPEN = 64;

/** One lane per exchange: the broker closes a channel for one bad exchange, and must take no other's messages with it. */
export class Lanes<Lane extends { isIdle: boolean; close(): Promise<void> }> {
  private readonly lanes = new Map<string, Lane>();

  constructor(private readonly create: () => Lane) {}

  for({ exchange, properties: { userId } }: WireMessage): Lane {
    // A wrong user id closes the channel too.
    const key = userId === undefined ? exchange : `${exchange}\n${userId}`;
    let lane = this.lanes.get(key);
    if (!lane) {
      if (this.lanes.size >= KEPT_OPEN) this.closeIdle();
      this.lanes.set(key, (lane = this.create()));
    }
    return lane;
  }

  all(): Lane[] {
    return [...this.lanes.values()];
  }

  private closeIdle(): void {
    for (const [key, lane] of this.lanes) {
      if (!lane.isIdle) continue;
      this.lanes.delete(key);
      void lane.close();
    }
  }
}
