export { IdleTimeoutError } from '../core/errors.js';
export { RABBIT_BROKER, getRabbitBrokerToken } from '../core/tokens.js';
export type { BrokerMessage, PublishedFilter } from './history.js';
export { MemoryBroker, type MemoryBrokerOptions } from './memory-broker.js';
