export type { RabbitCredentials } from './connection/credentials.js';
export type { RabbitEvents, RabbitStatus } from './connection/events.js';
export type { ConsumerState } from './consuming/consumer.js';
export type { BlockingKey } from './consuming/source/source.js';
export type { StreamGap } from './consuming/stream/position.js';
export type { StreamConsumerOptions } from './runtime/stream-options.js';
export type { PerKeyOptions, RateLimitOptions } from './runtime/per-key.js';
export { RabbitContext } from './consuming/context.js';
export type { DeadLetterInfo } from './receiving/death-record.js';
export type { AckMode } from './consuming/pipeline/event-job.js';
export { ContractError } from './contracts/contract-error.js';
export type { Codec } from './message/codecs.js';
export type { PublishOptions } from './message/compose.js';
export type { Limits } from './util/limits.js';
export type { Duration } from './util/duration.js';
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
} from './util/errors.js';
export type { FieldTable, FieldValue, MessageProperties } from './message/message.js';
export { getRabbitBrokerToken, RABBIT_BROKER } from './runtime/tokens.js';
export type { DeadLetterData, DeadLetterMessage } from './admin/dead-letters/dead-letter-message.js';
export type {
  DeadLetterProgress,
  DeadLetterReplay,
  DeadLetters,
  DeadLetterSelection,
  DeadLetterSummary,
} from './admin/dead-letters/dead-letters.js';
export type { DeadLetterGroup } from './admin/dead-letters/groups.js';
export { DeadLettersBusyError } from './admin/dead-letters/lock.js';
export type { DeadLetterOptions, ExponentialRetry } from './consuming/outcome/options.js';
export type { PulledMessage } from './runtime/puller.js';
export type { RabbitClientProxyOptions } from './nest/compat/client-proxy.js';
export { RabbitClient, type QueueStats, type RabbitTransaction, type RequestOptions } from './runtime/client.js';
export type { OptionsFactory } from './nest/discovery/declarations.js';
export {
  DeadLetter,
  DeadLetterConsumer,
  QueueConsumer,
  RpcHandler,
  StreamConsumer,
} from './nest/discovery/decorators.js';
export { CronConsumer } from './nest/discovery/decorators.js';
export type { CronConsumerOptions, CronQueueOptions } from './runtime/cron-options.js';
export type { CronTick } from './schedules/ticks.js';
export { DelayedPublish } from './nest/discovery/delayed-publish.js';
export type {
  DeadLetterConsumerOptions,
  DelayedPublishOptions,
  HandlingOptions,
  QueueConsumerOptions,
  RpcHandlerOptions,
  SubscribeOptions,
} from './runtime/handler-options.js';
export { RabbitHealthIndicator, type OutboxHealth, type RabbitHealth } from './runtime/health.js';
export type { DelayHealth } from './delay/backlog.js';
export type { OutgoingMessage, RabbitMiddleware } from './runtime/middleware.js';
export type { PatternOptions, RabbitDatabase, RabbitModuleOptions } from './runtime/module-options.js';
export {
  RabbitModule,
  type RabbitClientProxyAsyncOptions,
  type RabbitFeatureOptions,
  type RabbitModuleAsyncOptions,
  type RabbitOptionsFactory,
} from './nest/module/rabbit.module.js';
export { RabbitServer } from './nest/module/server.js';
export type { RabbitSubscription } from './runtime/subscribe.js';
export {
  getRabbitClientToken,
  getRabbitHealthToken,
  getRabbitServerToken,
  InjectRabbitClient,
  RABBIT_TRANSPORT,
} from './nest/module/tokens.js';
export { rabbitTransport } from './nest/module/transport.js';
export type { BindingOptions, ExchangeOptions, QueueOptions } from './topology/plan/options.js';
export type { PlannedExchange, PlannedQueue, Topology } from './topology/plan/topology.js';
