import type { Missed, ScheduleRule } from '../schedules/due-ticks.js';
import { tickId } from '../schedules/ticks.js';
import { loadCron, Timetable } from '../schedules/timetable.js';
import { aQueue, optionsOf, type QueueOptions } from '../topology/plan/options.js';
import { aName, anything, isRecord, oneOf, options, satisfies, within, type Check } from '../util/checks.js';
import {
  HANDLING_CHECKS,
  type ConnectionChoice,
  type HandlingOptions,
  type QueueConsumerOptions,
} from './handler-options.js';

/** The options of a schedule's queue. The others could drop a tick, or let two run at once. */
export interface CronQueueOptions extends Pick<
  QueueOptions,
  'type' | 'messageTtl' | 'deliveryLimit' | 'deadLetterExchange' | 'deadLetterRoutingKey'
> {
  /** Its name on the broker. */
  name: string;
}

/** The options of `@CronConsumer`. */
export interface CronConsumerOptions
  extends Pick<HandlingOptions, 'ack' | 'timeout' | 'consumerTag'>, ConnectionChoice {
  /** The queue that gets a message for each tick: a name, or the options to declare it with. It also names the schedule. */
  queue: string | CronQueueOptions;
  /** Five fields from minute to day of the week, or six with the seconds first. */
  cron: string;
  /** An IANA name, such as `Europe/Berlin`; UTC by default. */
  timeZone?: string;
  /** Which ticks run after more than a minute of downtime: the `latest`, which is the default, `all`, or none with `skip`. */
  missed?: Missed;
}

/** With its expression parsed. */
export type ResolvedCronOptions = CronConsumerOptions & { rule: ScheduleRule };

const checkQueueOptions = options<CronQueueOptions>(
  {
    name: anything,
    type: oneOf('quorum', 'classic'),
    messageTtl: anything,
    deliveryLimit: anything,
    deadLetterExchange: anything,
    deadLetterRoutingKey: anything,
  },
  'name',
);

const aCronQueue: Check = (value, what) => {
  if (isRecord(value)) checkQueueOptions(value, what);
  aQueue(value, what);
  aName(
    tickId(optionsOf(value as CronConsumerOptions['queue']).name, 0),
    "A tick's id, which is the queue and a time,",
  );
};

const aText = satisfies('a string that is not empty', (value) => typeof value === 'string' && value.trim() !== '');

export const checkCronConsumer = options<CronConsumerOptions>(
  {
    queue: aCronQueue,
    cron: aText,
    timeZone: aText,
    missed: oneOf('latest', 'all', 'skip'),
    ack: HANDLING_CHECKS.ack,
    timeout: HANDLING_CHECKS.timeout,
    consumerTag: HANDLING_CHECKS.consumerTag,
    connection: aName,
  },
  'queue',
  'cron',
);

export async function resolveCron(given: CronConsumerOptions, origin: string): Promise<ResolvedCronOptions> {
  const { cron, timeZone = 'UTC', missed = 'latest' } = given;
  const library = await loadCron();
  return { ...given, rule: { timetable: within(origin, () => new Timetable(library, cron.trim(), timeZone)), missed } };
}

/** A single active consumer that holds one message at a time keeps the runs apart, over all instances. */
export function tickConsumerOptions({ queue, ack, timeout, consumerTag }: CronConsumerOptions): QueueConsumerOptions {
  const serial = { queue: { ...optionsOf(queue), singleActiveConsumer: true }, concurrency: 1, prefetch: 1 };
  return { ...serial, ack, timeout, consumerTag };
}
