import { expect, test } from '@jest/globals';
import { simulate, TIMEOUT } from './in-own-process.js';

test(
  'the random scenarios of seeds 101 to 250 pass',
  async () => {
    expect(await simulate('--seed', '101', '--runs', '150', '--no-shrink')).toEqual({
      failed: false,
      output: expect.stringMatching(/^150 scenarios .* 0 failed/),
    });
  },
  TIMEOUT,
);
