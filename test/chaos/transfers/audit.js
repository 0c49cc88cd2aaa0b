import { query } from '../../support/postgres/server.js';

export const TABLES = { bank: ['debits', 'rollbacks', 'receipts'], payee: ['credits'] };

export const ask = ({ postgres, databases }, role, text) => query(postgres.urlOf(databases[role]), text);
export const countOf = async (scene, role, table) =>
  Number((await ask(scene, role, `select count(*) from ${table}`))[0].count);

/** The ids of the transfers in each table, once for each row. */
export async function effectsIn(scene) {
  const idsIn = async (role, table) => (await ask(scene, role, `select id from ${table}`)).map(({ id }) => id);
  return {
    debits: await idsIn('bank', 'debits'),
    credits: await idsIn('payee', 'credits'),
    receipts: await idsIn('bank', 'receipts'),
  };
}

function timesOf(ids) {
  const times = new Map();
  for (const id of ids) times.set(id, (times.get(id) ?? 0) + 1);
  return times;
}

/**
 * Each debit must have one credit and one receipt. A failover makes the database itself forget commits, so an exception
 * is made for exactly the rows that an old primary had and its standby lacked. A message that was never sent left no such row.
 */
export async function audit(scene) {
  const { forgotten } = scene;
  const effects = await effectsIn(scene);
  const [debits, credits, receipts] = [effects.debits, effects.credits, effects.receipts].map(timesOf);
  const where = (times, holds) => [...times.keys()].filter(holds);
  const hasNoCommit = (id) => !debits.has(id) && !forgotten.debits.has(id);
  const lostItsCredit = (id) => !credits.has(id) && forgotten.credits.has(id);
  const findings = {
    'credits missing': where(debits, (id) => !credits.has(id) && !lostItsCredit(id)),
    'credits repeated': where(credits, (id) => credits.get(id) > 1),
    'credits with no commit': where(credits, hasNoCommit),
    'receipts missing': where(debits, (id) => !receipts.has(id) && !forgotten.receipts.has(id) && !lostItsCredit(id)),
    // A credit that was forgotten and made again has sent a receipt each time.
    'receipts repeated': where(receipts, (id) => receipts.get(id) > 1 && !forgotten.credits.has(id)),
    'receipts with no commit': where(receipts, hasNoCommit),
  };
  return {
    committed: debits.size,
    rolledBack: await countOf(scene, 'bank', 'rollbacks'),
    forgottenInFailovers: Object.fromEntries(Object.entries(forgotten).map(([table, ids]) => [table, ids.size])),
    unfinished: new Set([...findings['credits missing'], ...findings['receipts missing']]).size,
    violations: Object.entries(findings)
      .filter(([, ids]) => ids.length > 0)
      .map(([what, ids]) => ({ what, count: ids.length, examples: ids.slice(0, 5) })),
  };
}
