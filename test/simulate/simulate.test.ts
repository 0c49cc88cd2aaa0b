// The simulation takes over its process's timers, so it runs in a process of its own.
import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { expect, test } from '@jest/globals';

const TIMEOUT = 120_000;

function simulate(...args: string[]): Promise<{ failed: boolean; output: string }> {
  const script = fileURLToPath(new URL('run.js', import.meta.url));
  return new Promise((resolve) =>
    execFile(process.execPath, [script, ...args], { timeout: TIMEOUT }, (error, stdout, stderr) =>
      resolve({ failed: error !== null, output: stdout + stderr }),
    ),
  );
}

test.each([
  ['the first 250 random scenarios pass', ['--runs', '250', '--no-shrink'], /^250 scenarios .* 0 failed/],
  ['the scenarios that once failed pass', ['--regressions'], /^passed /],
  ['the checks catch an application that breaks its options', ['--sabotaged'], /^caught /],
])(
  '%s',
  async (_title, args, report) => {
    expect(await simulate(...args)).toEqual({ failed: false, output: expect.stringMatching(report) });
  },
  TIMEOUT,
);

test(
  'a scenario runs the same way every time',
  async () => {
    const scenario = JSON.stringify({
      broker: '3.10',
      instances: 3,
      consumer: { rateLimit: { max: 3, per: '1s' } },
      deadLetter: { retry: ['1s'] },
      handler: { takes: '1s' },
      events: [
        { do: 'publish', count: 20, fault: 'failsOnce' },
        { do: 'deploy' },
        { after: '2s', do: 'stopBroker', for: '10s' },
      ],
    });
    const [first, second] = await Promise.all([simulate('--replay', scenario), simulate('--replay', scenario)]);

    expect(first.output).toContain('ends m20: handled');
    expect(second.output).toBe(first.output);
  },
  TIMEOUT,
);
