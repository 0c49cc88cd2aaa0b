// What the three contenders that run in Nest have in common. Plain JavaScript applies decorators by calling them.
import 'reflect-metadata';
import { Logger, Module, UseGuards, UseInterceptors, UsePipes } from '@nestjs/common';
import { tap } from 'rxjs';

Logger.overrideLogger(false);

const runs = { guard: 0, pipe: 0, interceptor: 0 };

const ENHANCERS = [
  UseGuards({ canActivate: () => ++runs.guard > 0 }),
  UsePipes({ transform: (value) => (runs.pipe++, value) }),
  UseInterceptors({ intercept: (_context, next) => next.handle().pipe(tap(() => runs.interceptor++)) }),
];

/** A contender that skipped an enhancer would look fast. */
export function checkEnhancers({ enhancers, warmUp, count, limit }) {
  const least = Math.max(runs.guard, warmUp + (limit ? 1 : count));
  if (enhancers && Object.values(runs).some((times) => times < least))
    throw new Error(`Not every enhancer ran on each message: ${JSON.stringify(runs)}`);
}

/** A class with one method for each of `methods`: `{ decorators, parameters, body }`. */
export function classOf(job, classDecorator, methods) {
  class Handlers {}
  methods.forEach(({ decorators, parameters, body }, index) => {
    const key = `handle${index}`;
    const descriptor = { value: body, configurable: true, writable: true };
    Object.defineProperty(Handlers.prototype, key, descriptor);
    parameters.forEach((decorate, position) => decorate(Handlers.prototype, key, position));
    Reflect.decorate([...decorators, ...(job.enhancers ? ENHANCERS : [])], Handlers.prototype, key, descriptor);
  });
  classDecorator(Handlers);
  return Handlers;
}

export function moduleOf(metadata) {
  class BenchModule {}
  Module(metadata)(BenchModule);
  return BenchModule;
}

export const QUIET = { logger: false, abortOnError: false };
