// `npm run bench`. The method is in docs/performance.md; --help lists the flags.
import { execFileSync } from 'node:child_process';
import { mkdirSync } from 'node:fs';
import { availableParallelism, cpus, totalmem } from 'node:os';
import { join } from 'node:path';
import { HELP, readOptions } from './options.js';
import { writePage } from './page.js';
import { figureTables, fullReport, setupOf, targetTable } from './report.js';
import { loadRows, saveRow } from './results.js';
import { MEMORY_STAGE, openStage } from './stage.js';
import { runWorkload } from './trials.js';
import { scaled } from './workloads.js';
import { CACHE, prepareWorkspace, ROOT } from './workspace.js';

const PROFILES = join(CACHE, 'profiles');
const REPORTED_PACKAGES = ['@nestjs/microservices', '@golevelup/nestjs-rabbitmq', 'amqplib'];
const HARDWARE = `${availableParallelism()} cores of ${cpus()[0].model.trim()}, ${Math.round(totalmem() / 2 ** 30)} GiB`;
const RUN = new Date().toISOString();

async function runRow({ workload, broker, nest }, stage, { entryOf, dependencies }, options) {
  const profileOf = (name, round) => {
    const path = join(PROFILES, `${workload.name}_${name}_${broker}_nest-${nest}_${round + 1}.cpuprofile`);
    console.log(`Profile: ${path}`);
    return path;
  };
  const outcomes = await runWorkload({
    stage,
    entryOf,
    workload: scaled(workload, options.scale),
    contenders: workload.contenders.filter((name) => options.contenders.includes(name)),
    repetitions: options.repetitions ?? workload.repetitions,
    profileOf: options.profile ? profileOf : undefined,
  });
  const software = [
    `Node ${process.versions.node}`,
    ...(stage.fullVersion ? [`RabbitMQ ${stage.fullVersion}`] : []),
    ...REPORTED_PACKAGES.map((name) => `${name} ${dependencies[name]}`),
  ];
  for (const outcome of Object.values(outcomes)) {
    Object.assign(outcome, { run: RUN, scale: options.scale, hardware: HARDWARE, software });
    if (outcome.error) process.exitCode = 1;
  }
  const row = { workload: workload.name, broker, nest, outcomes };
  return options.isSaved ? saveRow(options.results, row) : row;
}

async function run(options) {
  const distinct = (field) => [...new Set(options.plan.map((step) => step[field]))];
  if (!options['no-build']) execFileSync('npm', ['run', '--silent', 'build'], { cwd: ROOT, stdio: 'inherit' });
  const needsReleased =
    options.contenders.includes('released') &&
    distinct('workload').some(({ contenders }) => contenders.includes('released'));
  const workspaces = Object.fromEntries(distinct('nest').map((nest) => [nest, prepareWorkspace(nest, needsReleased)]));
  if (options.profile) mkdirSync(PROFILES, { recursive: true });

  const rows = [];
  for (const broker of distinct('broker')) {
    const stage = broker === 'memory' ? MEMORY_STAGE : await openStage(broker);
    for (const step of options.plan.filter((each) => each.broker === broker)) {
      const start = performance.now();
      const row = await runRow(step, stage, workspaces[step.nest], options);
      const seconds = Math.round((performance.now() - start) / 1000);
      console.log(`\n${row.workload}: ${setupOf(row)} (${seconds} s)\n${figureTables([row])}`);
      rows.push(row);
    }
    await stage.close();
  }
  console.log(`\n${targetTable(rows)}`);
}

function savedRows({ results }) {
  const rows = loadRows(results);
  if (rows.length === 0) throw new Error(`${results} holds no results. Run the benchmark first.`);
  return rows;
}

try {
  const options = readOptions();
  if (options.help) console.log(HELP);
  else if (options.report) console.log(fullReport(savedRows(options)));
  else await run(options);
  if (options.docs && options.isSaved && !options.help) writePage(join(ROOT, 'docs'), savedRows(options));
} catch (error) {
  console.error(error.message);
  // The broker and the contenders end with this process.
  process.exit(1);
}
