import { namespaceOf } from '../admin/queues/overview.js';
import { DEAD_LETTERS } from '../util/defaults.js';
import { quote, TopologyError } from '../util/errors.js';
import { deadLetterQueueOf, isDeadLetterQueue } from '../message/stored-format.js';
import type { DeadLetterMessage, DeadLetters, DeadLetterSelection } from '../dead-letter/dead-letters.js';
import type { Services } from '../runtime/services.js';
import { defineCommand, misuse, wholeNumber, type Flags, type Invocation } from './command.js';
import { CONNECTION_FLAGS, NAMESPACE_FLAG, withClient } from './connect.js';
import { Exit } from './exit-codes.js';
import { ErrorGroups, FILTER_FLAGS, filterFrom, letterJson, letterLines } from './letters.js';
import { hasQueue, isForMissing, noSuch } from './lookup.js';
import { counted, shellWord, type Terminal } from './terminal.js';

const FLAGS = {
  ...FILTER_FLAGS,
  limit: { value: 'n', help: 'at most this many, oldest first' },
  in: { value: 'queue', help: 'the queue that holds them, if @DeadLetter names another than <queue>.dlq' },
  ...NAMESPACE_FLAG,
  ...CONNECTION_FLAGS,
} satisfies Flags;

const DRY_RUN = { 'dry-run': { help: 'count them and change nothing' } } satisfies Flags;

const letters = (count: number): string => counted(count, 'dead letter');

const ELSEWHERE = 'If @DeadLetter sends them to another queue, name it with --in.';

/** `queue` should hold the letters of `source`, and is missing. Whether `source` is there tells a typo from a wrong place. */
async function explainMissing(services: Services, source: string, queue: string): Promise<TopologyError> {
  if (queue !== deadLetterQueueOf(source)) return noSuch('queue', queue);
  if (!(await hasQueue(services, source)))
    return new TopologyError(`There is no queue ${quote(source)}, and no ${quote(queue)}.`);
  const namespace = namespaceOf(source);
  const advice = namespace === undefined ? ELSEWHERE : `For parked messages, give --namespace ${shellWord(namespace)}.`;
  return new TopologyError(`${quote(source)} has no dead-letter queue ${quote(queue)}. ${advice}`);
}

function withDeadLetters<T>(
  invocation: Invocation<typeof FLAGS>,
  work: (deadLetters: DeadLetters, selection: DeadLetterSelection) => Promise<T>,
): Promise<T> {
  const { subject, flags, terminal } = invocation;
  const selection = {
    filter: filterFrom(flags),
    limit: wholeNumber(flags.limit, 'limit'),
    onProgress: terminal.progress,
  };
  // People name the queue that they see filling up as often as its source.
  const namesDeadLetterQueue = flags.in === undefined && isDeadLetterQueue(subject);
  const source = namesDeadLetterQueue ? subject.slice(0, -deadLetterQueueOf('').length) : subject;
  return withClient(invocation, { namespace: flags.namespace }, (client, { services }) => {
    const deadLetters = client.deadLetters(source, { queue: flags.in });
    return work(deadLetters, selection).catch(async (error: unknown) => {
      // A replay fails in the same way for a letter whose exchange is gone.
      if (!isForMissing(error) || (await hasQueue(services, deadLetters.queue).catch(() => true))) throw error;
      throw await explainMissing(services, source, deadLetters.queue);
    });
  });
}

/** Hands over each chosen letter, and leaves it where it is. */
function look(
  deadLetters: DeadLetters,
  selection: DeadLetterSelection,
  see: (letter: DeadLetterMessage) => unknown = () => undefined,
): Promise<number> {
  const filter = async (letter: DeadLetterMessage): Promise<boolean> => {
    const isChosen = (await selection.filter?.(letter)) ?? true;
    if (isChosen) see(letter);
    return isChosen;
  };
  return deadLetters.replay({ ...selection, filter, dryRun: true });
}

function reportChange(
  terminal: Terminal,
  verb: 'replay' | 'purge',
  queue: string,
  count: number,
  dryRun = false,
): void {
  const done = { replay: 'Replayed', purge: 'Purged' }[verb];
  terminal.result({ queue, [done.toLowerCase()]: count, dryRun }, () => [
    `${dryRun ? `Would ${verb}` : done} ${letters(count)} from ${quote(queue)}.`,
  ]);
}

const list = defineCommand({
  name: 'dlq list',
  operands: ['<queue>'],
  summary: "Count a queue's dead letters, grouped by error.",
  flags: FLAGS,
  run: (invocation) =>
    withDeadLetters(invocation, async (deadLetters, selection) => {
      const { queue } = deadLetters;
      const groups = new ErrorGroups();
      const count = await look(deadLetters, selection, (letter) => groups.add(letter));
      const { subject, flags, terminal } = invocation;
      const source = flags.in === undefined ? '' : ` of ${quote(subject)}`;
      const narrowed = `${selection.filter ? ' after the filter' : ''}${count === selection.limit ? ', up to the limit' : ''}`;
      terminal.result({ queue, count, groups: groups.list() }, () => [
        `${letters(count)}${source} in ${quote(queue)}${narrowed}.`,
        ...groups.lines(),
        ...(count === 0 && !source && !narrowed ? [ELSEWHERE] : []),
      ]);
    }),
});

const show = defineCommand({
  name: 'dlq show',
  operands: ['<queue>'],
  summary: `Print the oldest dead letters, ${DEAD_LETTERS.peek} by default.`,
  flags: FLAGS,
  run: (invocation) =>
    withDeadLetters(invocation, async (deadLetters, selection) => {
      const { queue } = deadLetters;
      const found: DeadLetterMessage[] = [];
      await look(deadLetters, { ...selection, limit: selection.limit ?? DEAD_LETTERS.peek }, (letter) =>
        found.push(letter),
      );
      invocation.terminal.result({ queue, messages: found.map(letterJson) }, () => [
        ...found.flatMap(letterLines),
        `${letters(found.length)} shown from ${quote(queue)}.`,
      ]);
    }),
});

const replay = defineCommand({
  name: 'dlq replay',
  operands: ['<queue>'],
  summary: 'Send dead letters back to the queue that they left.',
  flags: { ...DRY_RUN, ...FLAGS },
  run: (invocation) =>
    withDeadLetters(invocation, async (deadLetters, selection) => {
      const dryRun = invocation.flags['dry-run'];
      const count = await deadLetters.replay({ ...selection, dryRun });
      reportChange(invocation.terminal, 'replay', deadLetters.queue, count, dryRun);
    }),
});

const purge = defineCommand({
  name: 'dlq purge',
  operands: ['<queue>'],
  summary: 'Delete dead letters for good, after asking.',
  flags: { ...DRY_RUN, yes: { short: 'y', help: 'do not ask' }, ...FLAGS },
  run(invocation) {
    const { flags, terminal } = invocation;
    const dryRun = flags['dry-run'];
    const mustAsk = !flags.yes && !dryRun;
    if (mustAsk && !terminal.canAsk)
      misuse('There is no terminal to ask on. Give --yes to purge, or --dry-run to count.');

    return withDeadLetters(invocation, async (deadLetters, selection) => {
      const { queue } = deadLetters;
      // The number in the question becomes the limit, so that letters which arrive meanwhile stay.
      const limit = mustAsk ? await look(deadLetters, selection) : selection.limit;
      if (mustAsk && limit && !(await terminal.confirm(`Delete ${letters(limit)} from ${quote(queue)} for good?`))) {
        terminal.note('Nothing was purged.');
        return Exit.failed;
      }
      reportChange(terminal, 'purge', queue, await deadLetters.purge({ ...selection, limit, dryRun }), dryRun);
      return Exit.ok;
    });
  },
});

export const DLQ_COMMANDS = [list, show, replay, purge];
