// What the runtime knows of `nestjs-warren/postgres`. An application with no database loads none of that.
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

/** Writes a message in a database transaction. If `checked` rejects, the message is taken out again. */
export type OutboxSink = (message: Composed, checked?: Promise<void>) => Promise<void>;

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
  /** For this `outbox` option, in the caller's async context. `undefined` leaves the message to the broker. */
  sinkFor(outbox: object | false | undefined): OutboxSink | undefined;
  cancel(target: CancelTarget, outbox: object | false | undefined): Promise<boolean>;
  inbox(options: InboxOptions): AroundHandler;
}

export const noDatabase = (feature: string): ConfigurationError =>
  new ConfigurationError(
    `${feature} needs a database. Set database in RabbitModule's options to an adapter from nestjs-warren/postgres.`,
  );
