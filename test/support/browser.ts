// A real browser, for the tests of the dashboard's page.
import { existsSync } from 'node:fs';
import { afterAll, beforeAll, test } from '@jest/globals';
import { chromium, type Browser } from 'playwright-core';
import type { World } from './world.js';

const CHROMIUM = '/usr/bin/chromium';

let browser: Browser;

/** Starts one browser for the file, and defines the tests that need it. */
export function withBrowser(title: string, define: (title: string) => void) {
  if (!existsSync(CHROMIUM)) {
    const complaint = `There is no browser at ${CHROMIUM}. To get one, run: apt-get install chromium.`;
    if (process.env.CI) throw new Error(complaint);
    process.stderr.write(`Not tested: ${complaint}\n`);
    return test.skip(`${title} (there is no browser)`, () => {});
  }
  beforeAll(async () => void (browser = await chromium.launch({ executablePath: CHROMIUM })), 120_000);
  afterAll(() => browser.close(), 60_000);
  define(title);
}

/** `faults` collects the page's errors, its security violations and its requests to other hosts. */
export async function open(world: World, url: string, options = {}) {
  const page = await browser.newPage(options);
  const faults: string[] = [];
  page.setDefaultTimeout(25_000);
  page.on('pageerror', (error) => faults.push(error.message));
  page.on('console', (message) => /Content Security|Trusted/i.test(message.text()) && faults.push(message.text()));
  page.on('request', (sent) => !/^(http:\/\/127\.0\.0\.1|data):/.test(sent.url()) && faults.push(sent.url()));
  world.onClose(() => page.close());
  await page.goto(url);
  return { page, faults };
}
