import type { RabbitStatus } from '../connection/events.js';
import type { ConsumerState } from '../consuming/consumer.js';
import type { BlockingKey } from '../consuming/source/source.js';
import type { StreamGap } from '../consuming/stream/position.js';
import type { DelayHealth } from '../delay/backlog.js';
import { hideFields } from '../util/hidden-fields.js';
import type { Runtime } from './runtime.js';

/** The outbox table as it was last measured, about a second ago. */
export interface OutboxHealth {
  /** Messages that are due and not yet sent. */
  backlog: number;
  /** Milliseconds since the oldest of them was due. */
  age: number;
  /** Messages that the broker would neither take nor park. They are tried again every ten minutes. */
  stuck: number;
}

/** What `RabbitHealthIndicator.check` reports under its key. */
export interface RabbitHealth {
  /** Up while connected and not blocked, with every consumer consuming or paused. */
  status: 'up' | 'down';
  /** The same as the client's `status`. */
  connection: RabbitStatus;
  /** The broker is short of memory or disk, and takes no publishes. */
  blocked: boolean;
  /** By queue. */
  consumers: Record<string, ConsumerState>;
  /** Present with a `database`. */
  outbox?: OutboxHealth;
  /** Delayed messages and retries that are due and have not arrived. */
  delays: DelayHealth;
  /** By queue, for those that have one. An open breaker waits by design, and leaves the status up. */
  breakers?: Record<string, 'open' | 'closed'>;
  /** By queue, the keys whose waiting messages fill a look-ahead, so that other keys may wait behind them. The status stays up. */
  blockingKeys?: Record<string, BlockingKey[]>;
  /** By group, for a day: messages that its stream no longer had when it came to them. A restart would not help, so the status stays up. */
  streamGaps?: Record<string, StreamGap>;
  /** Why it is down. */
  message?: string;
}

/** For `@nestjs/terminus`. It reads what the connection already knows, so a probe costs the broker nothing. */
export class RabbitHealthIndicator {
  private readonly runtime: Runtime;

  /** @internal */
  constructor(runtime: Runtime) {
    this.runtime = runtime;
    hideFields(this);
  }

  /** `health.check([() => rabbit.check('rabbitmq')])` */
  check<Key extends string = 'rabbitmq'>(key: Key = 'rabbitmq' as Key): Record<Key, RabbitHealth> {
    const { connector, health: checks } = this.runtime.services;
    const { status: connection, problem } = connector;
    const findings = checks.findings();
    const consumers = this.runtime.consumers.states();
    const idle = Object.keys(consumers).filter(
      (queue) => consumers[queue] !== 'consuming' && consumers[queue] !== 'paused',
    );
    const problems =
      connection === 'connected'
        ? [idle.length > 0 && `Not consuming: ${idle.join(', ')}.`, ...findings.map((finding) => finding.problem)]
        : [problem?.message ?? `The connection is ${connection}.`];
    const message = problems.filter(Boolean).join(' ');
    const health: RabbitHealth = {
      status: message ? 'down' : 'up',
      connection,
      blocked: connection === 'blocked',
      consumers,
      ...(Object.assign({}, ...findings.map((finding) => finding.fields)) as Pick<RabbitHealth, 'delays'>),
      ...(message && { message }),
    };
    return { [key]: health } as Record<Key, RabbitHealth>;
  }
}
