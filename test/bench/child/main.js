// One trial of one contender. It loads, says so, runs the job that it is then sent, and exits.
import * as scenarios from './scenarios.js';

const { start } = await import(`./contenders/${process.argv[2]}.js`);

process.once('disconnect', () => process.exit());
process.once('message', async (job) => {
  const scenario = scenarios[job.scenario] ?? (await import('./memory-scenarios.js'))[job.scenario];
  const apps = [];
  const result = await scenario(job, async (handlers = {}) => {
    apps.push(await start(job, handlers));
    return apps.at(-1);
  });
  for (const app of apps) await app.close();
  process.send(result, () => process.exit());
});
process.send('loaded');
