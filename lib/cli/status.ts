import { setTimeout as sleep } from 'node:timers/promises';
import { overviewOf, type Overview } from '../admin/queues/overview.js';
import { problemsOf, problemsOfOutbox, type OutboxOverview } from '../admin/queues/problems.js';
import type { AttachedDatabase } from '../runtime/database.js';
import { toMilliseconds } from '../util/duration.js';
import { ConnectionError, messageOf } from '../util/errors.js';
import { CLI } from '../util/tuning/admin.js';
import { defineCommand, misuse, wholeNumber, type Flags } from './command.js';
import { Exit } from './exit-codes.js';
import { migrationFindings } from './format-v1.js';
import { SURVEY_FLAGS, surveyOf, withSources } from './sources.js';
import { counted, table, type Terminal } from './terminal.js';

const FLAGS = {
  watch: { short: 'w', help: 'keep it current, until stopped; with --json, one line each time' },
  interval: { value: 'duration', help: 'how often --watch looks; 2s by default' },
  'max-ready': { value: 'n', help: 'a longer backlog is a problem; by default only one with no consumer is' },
  'max-dead': { value: 'n', help: 'more dead letters in one queue are a problem; 0 by default' },
  ...SURVEY_FLAGS,
} satisfies Flags;

interface OutboxFindings {
  /** `null` if the module has one that could not be read. */
  outbox?: OutboxOverview | null;
  problems: string[];
}

async function checkOutbox(database: AttachedDatabase | undefined, isLeftOut: boolean): Promise<OutboxFindings> {
  if (!database || isLeftOut) return { outbox: database && null, problems: [] };
  try {
    const outbox = await database.measureOutbox();
    return { outbox, problems: Array.from(problemsOfOutbox(outbox), ({ text }) => text) };
  } catch (error) {
    return { outbox: null, problems: [messageOf(error)] };
  }
}

function outboxLines(outbox: OutboxFindings['outbox']): string[] {
  if (outbox === undefined) return [];
  if (outbox === null) return ['The outbox was not checked.', ''];
  return [`The outbox holds ${counted(outbox.backlog + outbox.stuck, 'unsent message')}.`, ''];
}

function streamLines(queues: Overview['queues']): string[] {
  const rows = queues.flatMap(({ name, group }) => (group ? [[name, group.stream, String(group.lag)]] : []));
  const streams = queues.flatMap(({ name, retained }) =>
    retained === undefined ? [] : [[name, `${retained ?? '-'}`]],
  );
  return [
    ...(streams.length > 0 ? [...table([['STREAM', 'MESSAGES'], ...streams]), ''] : []),
    ...(rows.length > 0 ? [...table([['GROUP', 'STREAM', 'LAG'], ...rows]), ''] : []),
  ];
}

function linesOf({ queues, namespaces }: Overview, outbox: OutboxFindings['outbox'], problems: string[]): string[] {
  const row = (name: string, ...counts: (number | null)[]): string[] => [name, ...counts.map((n) => `${n ?? '-'}`)];
  return [
    ...table([
      ['QUEUE', 'READY', 'UNACKED', 'CONSUMERS', 'DEAD LETTERS'],
      ...queues
        .filter(({ retained }) => retained === undefined)
        .map((queue) =>
          queue.missing
            ? row(queue.name, null, null, null, queue.deadLetters)
            : row(queue.name, queue.ready, queue.unacked, queue.consumers, queue.deadLetters),
        ),
    ]),
    '',
    ...streamLines(queues),
    ...table([
      ['NAMESPACE', 'DELAYED', 'DUE', 'RELAYS', 'PARKED'],
      ...namespaces.map(({ namespace, waiting, due, relays, parked }) => row(namespace, waiting, due, relays, parked)),
    ]),
    '',
    ...outboxLines(outbox),
    ...(problems.length > 0 ? problems : ['Nothing needs attention.']),
  ];
}

/** An unreachable broker is shown as part of the status, and does not end the command. */
async function watch(look: () => Promise<unknown>, interval: number, terminal: Terminal): Promise<number> {
  while (terminal.isRead) {
    await look().catch((error: unknown) => {
      if (!(error instanceof ConnectionError)) throw error;
      const problem = messageOf(error);
      terminal.screen({ time: new Date(), ok: false, problems: [problem] }, () => [problem]);
    });
    await sleep(interval);
  }
  return Exit.ok;
}

export const status = defineCommand({
  name: 'status',
  operands: ['[module]'],
  summary: "Show each queue's backlog, consumers and dead letters, and what is delayed or parked.",
  flags: FLAGS,
  run(invocation) {
    const { subject, flags, terminal } = invocation;
    if (subject === '' && flags.management === undefined)
      misuse('AMQP cannot list queues. Give a compiled module, or --management with the URL of the management API.');
    const interval = toMilliseconds(flags.interval ?? CLI.watchInterval, '--interval');
    const most = {
      ready: wholeNumber(flags['max-ready'], 'max-ready') ?? Infinity,
      dead: wholeNumber(flags['max-dead'], 'max-dead') ?? 0,
    };

    return withSources(invocation, (sources) => {
      const survey = surveyOf(sources);
      const look = async (): Promise<number> => {
        const census = await survey.take();
        const overview = overviewOf(census, sources.application);
        const migrations = await migrationFindings(census, sources);
        // The provider that --without leaves out is usually the database.
        const { outbox, problems: ofOutbox } = await checkOutbox(sources.application?.database, Boolean(flags.without));
        const problems = [
          ...problemsOf(overview, most).map(({ text }) => text),
          ...ofOutbox,
          ...migrations.map(({ problem, cure }) => `${problem} ${cure}`),
        ];
        const result = { time: new Date(), ok: problems.length === 0, problems, ...overview, outbox };
        terminal[flags.watch ? 'screen' : 'result'](result, () => linesOf(overview, outbox, problems));
        return result.ok ? Exit.ok : Exit.attention;
      };
      return flags.watch ? watch(look, interval, terminal) : look();
    });
  },
});
