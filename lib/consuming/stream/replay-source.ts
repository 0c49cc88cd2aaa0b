import { OrderedSource } from '../source/ordered-source.js';
import type { SourceHost, SourceServices, SourceSettings } from '../source/source.js';
import type { StreamSource } from './stream-source.js';

/** The queue under a group's name, which gets its replayed dead letters. Only the instance that reads the stream consumes it. */
export class ReplaySource extends OrderedSource {
  constructor(
    services: SourceServices,
    host: SourceHost,
    settings: SourceSettings,
    private readonly stream: StreamSource,
  ) {
    super(services, host, settings);
    stream.replays = this;
  }

  override get isConsuming(): boolean {
    return !this.stream.isActive || super.isConsuming;
  }

  override async start(): Promise<void> {
    this.isWanted = true;
    if (this.stream.isActive) await super.start();
  }

  /** Call it when the stream's source has begun a turn. */
  async follow(): Promise<void> {
    if (this.isWanted) await this.start();
  }

  override admitsJobs(): boolean {
    return this.stream.admitsJobs();
  }
}
