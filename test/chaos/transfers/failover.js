import { setTimeout as sleep } from 'node:timers/promises';
import { countOf, effectsIn } from './audit.js';

/** A sequence is logged 32 values ahead, so the standby must miss more rows than that to give out their ids again. */
const MISSED_TRANSFERS = 100;
const LOAD = 1000;
const LONGEST_LAG = 10_000;

/** Promotes a standby that has missed the last commits, under load, and notes which effects the database has forgotten. */
export async function failOver(scene, order) {
  const { postgres: primary, databaseProxy } = scene;
  const standby = await primary.startStandby();
  const before = { ...scene };
  scene.postgres = standby;
  try {
    await order(LOAD);
    standby.lag();
    const target = (await countOf(before, 'bank', 'debits')) + MISSED_TRANSFERS;
    const deadline = Date.now() + LONGEST_LAG;
    while ((await countOf(before, 'bank', 'debits')) < target && Date.now() < deadline) await sleep(10);
    databaseProxy.refuse();
    databaseProxy.cut();
    // The restart ends every session, so that no commit is still under way when the two are compared.
    await Promise.all([standby.promote(), primary.stop().then(primary.start)]);
    const [had, has] = [await effectsIn(before), await effectsIn(scene)];
    for (const [table, ids] of Object.entries(had)) {
      const kept = new Set(has[table]);
      for (const id of ids) if (!kept.has(id)) scene.forgotten[table].add(id);
    }
    databaseProxy.retarget(standby.port);
    databaseProxy.accept();
  } finally {
    await primary.dispose();
  }
}
