export type { RabbitEvents, RabbitStatus } from './connection/link-events.js';
export type { ConsumerState } from './consuming/consumer.js';
export { RabbitContext } from './consuming/context.js';
export type { DeadLetterInfo } from './consuming/death-record.js';
export type { AckMode } from './consuming/event-job.js';
export type { Codec } from './core/codecs.js';
export type { PublishOptions } from './core/compose.js';
export type { Limits } from './core/defaults.js';
export type { Duration } from './core/duration.js';
export {
  ConfigurationError,
  ConnectionError,
  DecodeError,
  HandlerTimeoutError,
  NonRetryableError,
  PublishError,
  RabbitError,
  RpcRemoteError,
  RpcTimeoutError,
  TopologyError,
  UnroutableError,
  type PublishOutcome,
} from './core/errors.js';
export type { FieldTable, FieldValue, MessageProperties } from './core/message.js';
export { getRabbitBrokerToken, RABBIT_BROKER } from './core/tokens.js';
export type { DeadLetterMessage, DeadLetters, DeadLetterSelection } from './dead-letter/dead-letters.js';
export type { DeadLetterOptions, ExponentialRetry } from './dead-letter/options.js';
export type { PulledMessage } from './dead-letter/puller.js';
export type { RabbitClientProxyOptions } from './nest/client-proxy.js';
export { RabbitClient, type QueueStats, type RabbitTransaction, type RequestOptions } from './nest/client.js';
export type { OptionsFactory } from './nest/declarations.js';
export { DeadLetter, DeadLetterConsumer, QueueConsumer, RpcHandler } from './nest/decorators.js';
export { DelayedPublish } from './nest/delayed-publish.js';
export type {
  DeadLetterConsumerOptions,
  DelayedPublishOptions,
  HandlingOptions,
  QueueConsumerOptions,
  RpcHandlerOptions,
  SubscribeOptions,
} from './nest/handler-options.js';
export { RabbitHealthIndicator, type RabbitHealth } from './nest/health.js';
export type { PatternOptions, RabbitModuleOptions } from './nest/module-options.js';
export { RabbitModule, type RabbitModuleAsyncOptions } from './nest/rabbit.module.js';
export { RabbitServer, type RabbitSubscription } from './nest/server.js';
export {
  getRabbitClientToken,
  getRabbitHealthToken,
  getRabbitServerToken,
  InjectRabbitClient,
  RABBIT_TRANSPORT,
} from './nest/tokens.js';
export { rabbitTransport } from './nest/transport.js';
export type { BindingOptions, ExchangeOptions, QueueOptions } from './topology/options.js';
export type { PlannedExchange, PlannedQueue, Topology } from './topology/topology.js';
