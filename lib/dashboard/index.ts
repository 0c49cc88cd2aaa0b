export { RabbitDashboardModule, type RabbitDashboardAsyncOptions } from './dashboard.module.js';
export type { DashboardAccess, DashboardRequest, RabbitDashboardOptions } from './options.js';
export type { DeadLetterData } from '../admin/dead-letters/dead-letter-message.js';
