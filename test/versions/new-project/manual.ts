// The passages that a newcomer copies, read from the pages themselves.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { ROOT } from '../../package/processes.js';

function passage(page: string, pattern: RegExp) {
  const found = pattern.exec(readFileSync(join(ROOT, page), 'utf8'));
  if (!found) throw new Error(`${page} has nothing that matches ${pattern}.`);
  return found[1];
}

const FIRST_EXAMPLE = /^```ts\n(.*?)^```$/ms;

export const INSTALL = passage('README.md', /^```sh\n(.*?)^```$/ms);
export const EXAMPLE = passage('README.md', FIRST_EXAMPLE);
export const COMPILER_FLAGS = passage('README.md', /`tsc (--[^`]+)`/).split(' ');
export const GUIDE_TEST = passage('docs/guides/test-one-service.md', FIRST_EXAMPLE);
export const ATTACH = passage('docs/consuming.md', /`(app\.connectMicroservice\(.+?\))`/);

/** Fails if the text has changed so that the edit no longer applies. */
export function edited(text: string, pattern: string | RegExp, replacement: string) {
  const result = text.replace(pattern, replacement);
  if (result === text) throw new Error(`Found no ${pattern} in:\n${text}`);
  return result;
}
