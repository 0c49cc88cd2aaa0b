import { aSchema, createSchema, LATEST_VERSION, stepsFrom, Tables } from '../postgres/tables.js';
import { OUTBOX } from '../util/tuning/postgres.js';
import { defineCommand, misuse, wholeNumber } from './command.js';

export const sql = defineCommand({
  name: 'sql',
  operands: [],
  summary: 'Print the SQL that makes the tables of the outbox and the inbox.',
  flags: {
    schema: { value: 'name', help: `the adapter's schema; ${OUTBOX.schema} by default` },
    from: { value: 'version', help: 'only what tables of that version lack' },
  },
  run({ flags, terminal }) {
    const { schema = OUTBOX.schema } = flags;
    aSchema(schema, '--schema');
    const from = wholeNumber(flags.from, 'from') ?? 0;
    if (from > LATEST_VERSION) misuse(`--from must be at most ${LATEST_VERSION}, the latest version.`);
    const tables = new Tables(schema);
    const changes = stepsFrom(from, tables).flatMap((step) => step.statements);
    const statements = [...(from === 0 ? [createSchema(tables)] : []), ...changes].map(({ text }) => text);
    terminal.result({ version: LATEST_VERSION, statements }, () => [
      `-- The tables of nestjs-warren, version ${LATEST_VERSION}`,
      ...statements.flatMap((statement) => `\n${statement};`.split('\n')),
    ]);
    return Promise.resolve();
  },
});
