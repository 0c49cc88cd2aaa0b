import { refuse } from '../../util/checks.js';
import { DEFAULTS } from '../../util/defaults.js';
import { toMilliseconds, type Duration } from '../../util/duration.js';
import { checkDelay } from '../../delay/ladder.js';
import type { DeadLetterOptions, ExponentialRetry } from './options.js';

/** The step between delays that have two significant digits. Such a delay passes through two queues at most. */
const grain = (delay: number): number => 10 ** Math.max(0, String(Math.floor(delay)).length - 2);
const roundUp = (delay: number): number => Math.ceil(delay / grain(delay)) * grain(delay);

function exponentialDelays(given: ExponentialRetry): number[] {
  const { retries = DEFAULTS.retry.retries, factor = DEFAULTS.retry.factor } = given;
  const first = toMilliseconds(given.delay ?? DEFAULTS.retry.delay, 'retry.delay');
  const longest = toMilliseconds(given.maxDelay ?? Math.max(first, DEFAULTS.retry.maxDelay), 'retry.maxDelay');
  if (longest < first) refuse('retry.maxDelay is shorter than retry.delay. Raise it, or remove it.');
  return Array.from({ length: retries }, (_, index) => first && Math.min(longest, Math.round(first * factor ** index)));
}

/** `Array.isArray` alone does not narrow a readonly array. */
const isList = (retry: DeadLetterOptions['retry']): retry is readonly Duration[] => Array.isArray(retry);

/** The wait after each failed attempt. */
export class RetrySchedule {
  private readonly delays: number[];
  private readonly jitter: number = DEFAULTS.retry.jitter;

  constructor(retry: DeadLetterOptions['retry'] = []) {
    if (isList(retry)) {
      this.delays = retry.map((delay) => toMilliseconds(delay, 'retry'));
    } else {
      const { jitter = this.jitter } = retry;
      this.delays = exponentialDelays(retry);
      this.jitter = jitter === true ? 0.5 : Number(jitter);
    }
    this.delays.forEach(checkDelay);
  }

  get retries(): number {
    return this.delays.length;
  }

  /** `undefined` when that attempt was the last. */
  delayAfter(attempt: number): number | undefined {
    const delay = this.delays[attempt - 1];
    if (delay === undefined || this.jitter === 0) return delay;
    return Math.min(delay, roundUp(delay * (1 - this.jitter * Math.random())));
  }

  /** Every delay that `delayAfter` can give. */
  possibleDelays(): Set<number> {
    const possible = new Set(this.delays);
    for (const longest of new Set(this.delays)) {
      for (let delay = roundUp(longest * (1 - this.jitter)); delay < longest; delay += grain(delay))
        possible.add(delay);
    }
    return possible;
  }
}
