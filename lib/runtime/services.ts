import type { CrashGuard } from '../consuming/crashes/crash-guard.js';
import type { Delayer } from '../delay/delayer.js';
import type { ForwardingServices } from '../forwarding/forwarder.js';
import type { Committer } from '../publishing/commit.js';
import type { RequestServices } from '../rpc/send-reply.js';
import type { HealthChecks } from '../telemetry/health-checks.js';
import type { RabbitMiddleware } from './middleware.js';
import type { Outbound } from './outbound.js';

/** The parts that serve one connection. */
export interface Services extends ForwardingServices, RequestServices {
  delayer: Delayer;
  committer: Committer;
  crashGuard: CrashGuard;
  outbound: Outbound;
  health: HealthChecks;
  unclaimedTimeout: number;
  /** Outermost first. It is filled before the first message, once Nest has built the classes. */
  middleware: RabbitMiddleware[];
}
