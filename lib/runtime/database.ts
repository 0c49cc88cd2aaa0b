// What the runtime knows of `nestjs-warren/postgres`. An application with no database loads none of that.
import type { OutboxOverview } from '../admin/queues/problems.js';
import type { AroundHandler, RabbitContext } from '../consuming/context.js';
import type { Composed } from '../message/compose.js';
import { aFunction, options } from '../util/checks.js';
import { ConfigurationError } from '../util/errors.js';

/** The options of `@Inbox`. */
export interface InboxOptions<Payload = unknown> {
  /** What copies of one message have in common; the `messageId` by default. */
  id?(payload: Payload, context: RabbitContext): string | number | bigint | undefined;
}

export const checkInbox = options<InboxOptions>({ id: aFunction });

/** A message id, or the key that a delayed message waits under. */
export type CancelTarget = string | { delayKey: string };

/** One connection's use of its database. */
export interface AttachedDatabase {
  /** Makes or checks the tables. */
  prepare(): Promise<void>;
  /** Call it once the topology is declared, or a backlog would find no queues. */
  startRelay(): void;
  /** Sends what it can in a moment. The rest stays in the table. */
  stopRelay(): Promise<void>;
  /** Whether the caller's async context is that of an `@Inbox` handler which still runs. */
  readonly isInHandler: boolean;
  /** Whether `transaction` is that of an `@Inbox` handler which uses this connection's adapter. */
  isInboxTransaction(transaction: object): boolean;
  /** Writes a message in a database transaction. If `checked` rejects, the message is taken out again. */
  publishIn(transaction: object, message: Composed, checked?: Promise<void>): Promise<void>;
  /** Commits the messages in a transaction of their own, within the first one's `timeout`. */
  publishAlone(messages: readonly [Composed, ...Composed[]]): Promise<void>;
  cancel(target: CancelTarget, transaction?: object): Promise<boolean>;
  inbox(options: InboxOptions): AroundHandler;
  /** Reads the table now. It needs no relay, and changes nothing. */
  measureOutbox(): Promise<OutboxOverview>;
}

export const noDatabase = (feature: string): ConfigurationError =>
  new ConfigurationError(
    `${feature} needs a database. Set database in RabbitModule's options to an adapter from nestjs-warren/postgres.`,
  );
