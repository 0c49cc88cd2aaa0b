import { expect, test } from '@jest/globals';
import { simulate, TIMEOUT } from './in-own-process.js';

// One process runs all three, because loading and warming up take seconds.
test(
  'scenarios that once failed pass, sabotaged applications are caught, and the first 100 random scenarios pass',
  async () => {
    expect(await simulate('--regressions', '--sabotaged', '--runs', '100', '--no-shrink')).toEqual({
      failed: false,
      output: expect.stringMatching(/^(passed .*\n)+(caught .*\n)+100 scenarios .* 0 failed/),
    });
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
