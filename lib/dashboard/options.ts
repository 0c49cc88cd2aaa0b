import type { IncomingHttpHeaders } from 'node:http';
import type { DeadLetterData } from '../admin/dead-letters/dead-letter-message.js';

/** What the requests of Express and Fastify have in common. Give `authorize` your own type to see more. */
export interface DashboardRequest {
  /** With names in lower case. */
  headers: IncomingHttpHeaders;
  /** The client's address, as the framework sees it. */
  ip?: string;
  /** What a global guard or a middleware has put there. */
  user?: unknown;
}

/** What `authorize` returns to let a person in. */
export interface DashboardAccess {
  /** The name under which their actions are logged. */
  user: string;
  /** Only `true` allows them to replay, edit and discard. */
  canWrite?: boolean;
}

export type Verdict = DashboardAccess | false | null | undefined | 0 | '';

/** The options of `RabbitDashboardModule.register`. */
export interface RabbitDashboardOptions<Request = DashboardRequest> {
  /** Where the page is, under the application's global prefix. */
  path: string;
  /** Runs for every request. A false value refuses it. */
  authorize(request: Request): Verdict | Promise<Verdict>;
  /** Returns what may be shown and searched of a dead letter. A letter that it changes cannot be edited. */
  redact?(letter: DeadLetterData): DeadLetterData;
  /**
   * The URL of the management API, with which the page shows the whole virtual host. A string is for the unnamed or the
   * only connection. An object gives one for each connection by name, with `''` for the unnamed one.
   */
  management?: string | Record<string, string>;
}
