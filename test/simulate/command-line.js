import 'reflect-metadata';
import { parseArgs } from 'node:util';
import fc from 'fast-check';
import { scenarios } from './arbitraries.js';
import { REGRESSIONS } from './regressions.js';
import { SABOTAGED } from './sabotaged.js';
import { simulate } from './simulation.js';

const MOST_SHRINKING_RUNS = 400;
const SEEDS_SHOWN = 8;

const FLAGS = {
  seed: { type: 'string', default: '1' },
  runs: { type: 'string' },
  only: { type: 'string' },
  'no-shrink': { type: 'boolean' },
  regressions: { type: 'boolean' },
  sabotaged: { type: 'boolean' },
  replay: { type: 'string' },
};

/** Each seed stands for one scenario, so that a run can be cut into parts and any one repeated alone. */
const drawing = (seed) => ({ seed, numRuns: 1, unbiased: true });
const scenarioOf = (seed) => fc.sample(scenarios, drawing(seed))[0];

function wholeNumber(text, flag) {
  if (!/^[1-9]\d{0,8}$/.test(text)) throw new Error(`--${flag} must be a whole number above 0, not "${text}".`);
  return Number(text);
}

function printViolations(violations) {
  for (const { check, text } of violations) console.log(`  ${check}: ${text}`);
}

/** The smallest scenario that fast-check finds to fail the same check. */
async function shrink(seed, check) {
  const tried = new Map();
  const passes = async (scenario) => {
    const text = JSON.stringify(scenario);
    if (!tried.has(text) && tried.size < MOST_SHRINKING_RUNS) tried.set(text, await simulate(scenario));
    return !tried.get(text)?.some((violation) => violation.check === check);
  };
  const { counterexample } = await fc.check(fc.asyncProperty(scenarios, passes), drawing(seed));
  if (!counterexample)
    throw new Error(`Seed ${seed} failed once and then passed: the simulation is not deterministic.`);
  const text = JSON.stringify(counterexample[0]);
  printViolations(tried.get(text));
  console.log(`  npm run -s test:simulate -- --replay '${text}'`);
}

async function search(flags) {
  const first = wholeNumber(flags.seed, 'seed');
  const runs = wholeNumber(flags.runs ?? '1000', 'runs');
  const began = process.uptime();
  const seedsByCheck = new Map();
  let failed = 0;
  for (let seed = first; seed < first + runs; seed++) {
    const violations = (await simulate(scenarioOf(seed))).filter(({ check }) => check === (flags.only ?? check));
    if (violations.length > 0) failed++;
    for (const { check, text } of violations) {
      const earlier = seedsByCheck.get(check) ?? [];
      if (earlier.length < SEEDS_SHOWN) console.log(`Seed ${seed} fails ${check}: ${text}`);
      seedsByCheck.set(check, [...earlier, seed]);
    }
    const done = seed - first + 1;
    if (done % 1000 === 0 && done < runs) console.log(`${done} scenarios so far, of which ${failed} failed.`);
  }
  console.log(`${runs} scenarios from seed ${first} in ${Math.round(process.uptime() - began)} s: ${failed} failed.`);
  for (const [check, seeds] of seedsByCheck) {
    console.log(`\n${check} failed in ${seeds.length}, such as seeds ${seeds.slice(0, SEEDS_SHOWN).join(', ')}.`);
    if (!flags['no-shrink']) await shrink(seeds[0], check);
  }
  return failed;
}

/** Takes a seed, the name of a regression, or a scenario as JSON. */
async function replay(choice) {
  const scenario = /^\d+$/.test(choice)
    ? scenarioOf(Number(choice))
    : choice.startsWith('{')
      ? JSON.parse(choice)
      : REGRESSIONS[choice];
  if (!scenario) throw new Error(`--replay takes a seed, JSON, or one of: ${Object.keys(REGRESSIONS).join(', ')}.`);
  console.log(JSON.stringify(scenario));
  const violations = await simulate(scenario, console.log);
  console.log(violations.length === 0 ? 'Passed.' : 'Failed:');
  printViolations(violations);
  return violations.length;
}

async function runRegressions() {
  let failed = 0;
  for (const [name, scenario] of Object.entries(REGRESSIONS)) {
    const violations = await simulate(scenario);
    console.log(`${violations.length === 0 ? 'passed' : 'FAILED'} ${name}`);
    printViolations(violations);
    if (violations.length > 0) failed++;
  }
  return failed;
}

async function runSabotaged() {
  let missed = 0;
  for (const [check, scenario] of Object.entries(SABOTAGED)) {
    const isCaught = (await simulate(scenario)).some((violation) => violation.check === check);
    console.log(`${isCaught ? 'caught' : 'MISSED'} ${check}`);
    if (!isCaught) missed++;
  }
  return missed;
}

async function run(flags) {
  if (flags.replay) return replay(flags.replay);
  let failed = 0;
  if (flags.regressions) failed += await runRegressions();
  if (flags.sabotaged) failed += await runSabotaged();
  if (flags.runs || !(flags.regressions || flags.sabotaged)) failed += await search(flags);
  return failed;
}

/** Resolves to the exit code. */
export async function main(args) {
  const { values: flags } = parseArgs({ args, options: FLAGS });
  // Nest loads some modules at its first start, which would make the first scenario differ from its replay.
  await simulate({ handler: {}, events: [] });
  return (await run(flags)) === 0 ? 0 : 1;
}
