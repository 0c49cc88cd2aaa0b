import { hostname } from 'node:os';
import type { Broker } from '../broker/port.js';
import { Connector } from '../connection/connector.js';
import { CrashGuard } from '../consuming/crashes/crash-guard.js';
import { Republisher } from '../forwarding/republisher.js';
import { layered } from '../util/checks.js';
import type { Log } from '../util/logger.js';
import { Codecs } from '../message/codecs.js';
import { Composer } from '../message/compose.js';
import { DEFAULTS } from '../util/defaults.js';
import { DEFAULT_LIMITS, type Limits } from '../util/limits.js';
import { toMilliseconds } from '../util/duration.js';
import { UNCLAIMED } from '../util/tuning/consuming.js';
import { GeneratedNames } from '../message/stored-format.js';
import { Delayer } from '../delay/delayer.js';
import { LastHops } from '../delay/last-hops.js';
import { Committer } from '../publishing/commit.js';
import { Preflight } from '../publishing/preflight.js';
import { Publisher } from '../publishing/publisher.js';
import { Caller } from '../rpc/caller.js';
import { Replier } from '../rpc/replier.js';
import { HealthChecks } from '../telemetry/health-checks.js';
import { Telemetry } from '../telemetry/telemetry.js';
import { Reconciler } from '../topology/reconcile/reconciler.js';
import type { RabbitMiddleware } from './middleware.js';
import type { RabbitModuleOptions } from './module-options.js';
import { Outbound } from './outbound.js';
import type { Services } from './services.js';

export function createServices(options: RabbitModuleOptions, broker: Broker, logger: Log): Services {
  const limits = layered<Limits>(DEFAULT_LIMITS, options.limits);
  const codecs = new Codecs(options.codecs, limits);
  const telemetry = new Telemetry();
  const health = new HealthChecks();
  const middleware: RabbitMiddleware[] = [];
  const topology = new Reconciler(
    options.topology ?? 'declare',
    new GeneratedNames(options.namespace ?? DEFAULTS.namespace),
    logger,
  );
  const connector = new Connector(broker, {
    connectionName: options.connectionName ?? `${options.appId ?? hostname()}:${process.pid}`,
    logger,
    credentials: options.credentials,
    prepare: (pair, isStartup) => topology.attach(pair.consuming, isStartup),
  });
  connector.events.on('status', (status) => status === 'closed' && telemetry.close());
  connector.events.on('connect', (address) => telemetry.connectedTo(address));
  const preflight = new Preflight(connector, topology);
  const publisher = new Publisher(connector, preflight, topology, limits);
  health.add(() => ({ problem: connector.channels.problem ?? publisher.problem }));
  const republisher = new Republisher({ connector, topology, logger });
  const lastHops = new LastHops(connector, new Publisher(connector, preflight, topology, limits));
  const delayer = new Delayer({ connector, topology, logger, publisher, republisher, health, telemetry }, lastHops);
  const committer = new Committer(connector, topology);
  const outbound = new Outbound({
    connector,
    codecs,
    telemetry,
    middleware,
    publisher,
    delayer,
    composer: new Composer({
      clock: broker.clock,
      codecs,
      limits,
      appId: options.appId,
      publish: options.defaults?.publish,
      request: options.defaults?.request,
    }),
    committer,
    caller: new Caller(connector, preflight, codecs, limits),
  });
  return {
    logger,
    limits,
    codecs,
    telemetry,
    health,
    unclaimedTimeout: toMilliseconds(options.unclaimedTimeout ?? UNCLAIMED.timeout, 'unclaimedTimeout'),
    topology,
    connector,
    publisher,
    republisher,
    committer,
    crashGuard: new CrashGuard({ connector, topology, logger, publisher, republisher }),
    delayer,
    outbound,
    replier: new Replier(connector, preflight),
    middleware,
  };
}
