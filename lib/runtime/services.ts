import type { FailureServices } from '../dead-letter/failure-policy.js';
import type { RequestServices } from '../rpc/send-reply.js';
import type { HealthChecks } from '../telemetry/health-checks.js';
import type { RabbitMiddleware } from './middleware.js';
import type { Outbound } from './outbound.js';

/** The parts that serve one connection. */
export interface Services extends FailureServices, RequestServices {
  outbound: Outbound;
  health: HealthChecks;
  unclaimedTimeout: number;
  /** Outermost first. It is filled before the first message, once Nest has built the classes. */
  middleware: RabbitMiddleware[];
}
