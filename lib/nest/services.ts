import { hostname } from 'node:os';
import { Logger } from '@nestjs/common';
import type { Broker } from '../broker/port.js';
import { Link } from '../connection/link.js';
import { Copier } from '../consuming/copier.js';
import { layered } from '../core/checks.js';
import { Codecs } from '../core/codecs.js';
import { Composer } from '../core/compose.js';
import { DEFAULT_LIMITS, DEFAULTS, type Limits } from '../core/defaults.js';
import { GeneratedNames } from '../core/stored-format.js';
import type { FailureServices } from '../dead-letter/failure-policy.js';
import { Delayer } from '../delay/delayer.js';
import { Committer } from '../publishing/commit.js';
import { Publisher } from '../publishing/publisher.js';
import { Caller } from '../rpc/caller.js';
import { Replier } from '../rpc/replier.js';
import type { RequestServices } from '../rpc/send-reply.js';
import { Telemetry } from '../telemetry/telemetry.js';
import { TopologyKeeper } from '../topology/topology-keeper.js';
import type { RabbitModuleOptions } from './module-options.js';

/** The parts that serve one connection. */
export interface Services extends FailureServices, RequestServices {
  composer: Composer;
  committer: Committer;
  caller: Caller;
}

export function createServices(options: RabbitModuleOptions, broker: Broker): Services {
  const logger = new Logger(options.name === undefined ? 'RabbitMQ' : `RabbitMQ:${options.name}`);
  const limits = layered<Limits>(DEFAULT_LIMITS, options.limits);
  const codecs = new Codecs(options.codecs, limits);
  const telemetry = new Telemetry();
  const topology = new TopologyKeeper(
    options.topology ?? 'declare',
    new GeneratedNames(options.namespace ?? DEFAULTS.namespace),
    logger,
  );
  const link = new Link(broker, {
    connectionName: options.connectionName ?? `${options.appId ?? hostname()}:${process.pid}`,
    logger,
    prepare: (session, isStartup) => topology.attach(session.consuming, isStartup),
  });
  const publisher = new Publisher(link, topology, limits);
  const copier = new Copier({ link, topology, logger });
  return {
    logger,
    limits,
    codecs,
    telemetry,
    topology,
    link,
    publisher,
    copier,
    delayer: new Delayer({ link, topology, logger, publisher, copier }),
    composer: new Composer({
      codecs,
      limits,
      appId: options.appId,
      publish: options.defaults?.publish,
      request: options.defaults?.request,
    }),
    committer: new Committer(link, topology),
    caller: new Caller(link, codecs, limits, telemetry),
    replier: new Replier(link),
  };
}
