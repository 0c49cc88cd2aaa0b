// One trial of one contender. It loads, says so, runs the job that it is then sent, and exits.
import * as fairScenarios from './fair-scenarios.js';
import * as commonScenarios from './scenarios.js';

const scenarios = { ...commonScenarios, ...fairScenarios };
const [contender, scenarioName] = process.argv.slice(2);
const load = () => import(`./contenders/${contender}.js`);
// Loading Nest and the library is part of a boot, and of no other trial.
if (scenarioName !== 'boot') await load();

process.once('disconnect', () => process.exit());
process.once('message', async (job) => {
  const scenario = scenarios[job.scenario] ?? (await import('./memory-scenarios.js'))[job.scenario];
  const apps = [];
  const result = await scenario(job, async (handlers = {}) => {
    const { start } = await load();
    apps.push(await start(job, handlers));
    return apps.at(-1);
  });
  for (const app of apps) await app.close();
  process.send(result, () => process.exit());
});
process.send('loaded');
