import { createRequire } from 'node:module';
import { expect, test } from '@jest/globals';
import { NestFactory } from '@nestjs/core';

test('this run imports Nest 11', () => {
  const require = createRequire(import.meta.url);

  expect(require('./node_modules/@nestjs/core/package.json').version).toMatch(/^11\./);
  expect(NestFactory).toBe(require('./node_modules/@nestjs/core/index.js').NestFactory);
});
