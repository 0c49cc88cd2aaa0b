import { namespaceOf } from '../admin/queues/overview.js';
import { quote, TopologyError } from '../util/errors.js';
import { DEAD_LETTERS } from '../util/tuning/consuming.js';
import { deadLetterQueueOf, isDeadLetterQueue } from '../message/stored-format.js';
import type { DeadLetterMessage } from '../admin/dead-letters/dead-letter-message.js';
import type { DeadLetterReplay, DeadLetters, DeadLetterSelection } from '../admin/dead-letters/dead-letters.js';
import { Codecs } from '../message/codecs.js';
import type { Services } from '../runtime/services.js';
import { defineCommand, misuse, wholeNumber, type Flags, type Invocation } from './command.js';
import { CONNECTION_FLAGS, NAMESPACE_FLAG, readGivenFile, withClient } from './connect.js';
import { Exit } from './exit-codes.js';
import { FILTER_FLAGS, filterFrom, groupLines, letterJson, letterLines } from './letters.js';
import { hasQueue, isForMissing, noSuch } from './lookup.js';
import { counted, shellWord, type Terminal } from './terminal.js';

const FLAGS = {
  ...FILTER_FLAGS,
  group: { value: 'id', help: 'only this group, by the id that "list" prints' },
  limit: { value: 'n', help: 'at most this many, oldest first' },
  in: { value: 'queue', help: 'the queue that holds them, if @DeadLetter names another than <queue>.dlq' },
  ...NAMESPACE_FLAG,
  ...CONNECTION_FLAGS,
} satisfies Flags;

const DRY_RUN = { 'dry-run': { help: 'count them and change nothing' } } satisfies Flags;

const letters = (count: number): string => counted(count, 'dead letter');

const ELSEWHERE = 'If @DeadLetter sends them to another queue, name it with --in.';

/**
 * Explains that `queue`, the dead-letter queue of `source`, is missing. If `source` exists, its dead letters go
 * elsewhere. Otherwise the name is probably a typo.
 */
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
  if (flags.group === '') misuse('--group is empty.');
  const selection = {
    group: flags.group,
    filter: filterFrom(flags),
    limit: wholeNumber(flags.limit, 'limit'),
    onProgress: terminal.progress,
  };
  // Accept the name of the dead-letter queue as well as that of its source.
  const namesDeadLetterQueue = flags.in === undefined && isDeadLetterQueue(subject);
  const source = namesDeadLetterQueue ? subject.slice(0, -deadLetterQueueOf('').length) : subject;
  return withClient(invocation, { namespace: flags.namespace }, (client, { services }) => {
    const deadLetters = client.deadLetters(source, { queue: flags.in });
    return work(deadLetters, selection).catch(async (error: unknown) => {
      // A replay fails with the same error if a dead letter's exchange is gone.
      if (!isForMissing(error) || (await hasQueue(services, deadLetters.queue).catch(() => true))) throw error;
      throw await explainMissing(services, source, deadLetters.queue);
    });
  });
}

/** The ids of the selected dead letters, so that a later step acts on exactly those. */
async function idsOf(deadLetters: DeadLetters, selection: DeadLetterSelection): Promise<string[]> {
  const ids: string[] = [];
  await deadLetters.each(selection, ({ id }) => ids.push(id));
  return ids;
}

/**
 * Builds a replay with a new body. Exactly one dead letter must be selected, and if it is JSON, the body must be valid
 * JSON.
 */
async function withBody(
  deadLetters: DeadLetters,
  selection: DeadLetterSelection,
  body: Buffer,
): Promise<DeadLetterReplay> {
  let chosen: DeadLetterMessage | undefined;
  const count = await deadLetters.each(selection, (letter) => (chosen = letter));
  if (count !== 1 || !chosen)
    misuse(`--body-file needs a selection of one dead letter, and this one has ${count}. Choose it with --id.`);
  const isJson = /json/i.test(chosen.properties.contentType ?? 'json');
  if (isJson && new Codecs().decodeOrBytes({ content: body, properties: {} }) === body)
    misuse('The dead letter is JSON, and the content of --body-file is not valid JSON.');
  return { ids: [chosen.id], transform: () => body, onProgress: selection.onProgress };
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
  summary: "Count a queue's dead letters, grouped by cause.",
  flags: FLAGS,
  run: (invocation) =>
    withDeadLetters(invocation, async (deadLetters, selection) => {
      const { queue } = deadLetters;
      const { count, groups } = await deadLetters.summary(selection);
      const { subject, flags, terminal } = invocation;
      const source = flags.in === undefined ? '' : ` of ${quote(subject)}`;
      const narrowed = `${selection.filter || selection.group ? ' after the filter' : ''}${count === selection.limit ? ', up to the limit' : ''}`;
      terminal.result({ queue, count, groups }, () => [
        `${letters(count)}${source} in ${quote(queue)}${narrowed}.`,
        ...groupLines(groups),
        ...(count === 0 && !source && !narrowed ? [ELSEWHERE] : []),
      ]);
    }),
});

const show = defineCommand({
  name: 'dlq show',
  operands: ['<queue>'],
  summary: `Print the oldest dead letters, ${DEAD_LETTERS.peekLimit} by default.`,
  flags: FLAGS,
  run: (invocation) =>
    withDeadLetters(invocation, async (deadLetters, selection) => {
      const { queue } = deadLetters;
      const found: DeadLetterMessage[] = [];
      await deadLetters.each({ ...selection, limit: selection.limit ?? DEAD_LETTERS.peekLimit }, (letter) =>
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
  flags: {
    ...DRY_RUN,
    'body-file': { value: 'path', help: 'send this body instead; the selection must be one letter' },
    ...FLAGS,
  },
  async run(invocation) {
    const { 'dry-run': dryRun, 'body-file': path } = invocation.flags;
    const body = path === undefined ? undefined : await readGivenFile(path, 'body-file');
    return withDeadLetters(invocation, async (deadLetters, selection) => {
      const chosen = body ? await withBody(deadLetters, selection, body) : selection;
      const count = await deadLetters.replay({ ...chosen, dryRun });
      reportChange(invocation.terminal, 'replay', deadLetters.queue, count, dryRun);
    });
  },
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
      // Dead letters that arrive while the user is being asked to confirm must not be purged.
      const ids = mustAsk ? await idsOf(deadLetters, selection) : undefined;
      if (ids?.length && !(await terminal.confirm(`Delete ${letters(ids.length)} from ${quote(queue)} for good?`))) {
        terminal.note('Nothing was purged.');
        return Exit.failed;
      }
      reportChange(terminal, 'purge', queue, await deadLetters.purge({ ...selection, ids, dryRun }), dryRun);
      return Exit.ok;
    });
  },
});

export const DLQ_COMMANDS = [list, show, replay, purge];
