// What every application in a child process needs. Plain JavaScript has no decorator syntax, so they are called.
import 'reflect-metadata';
import { Controller, Module } from '@nestjs/common';
import { Ctx, Payload } from '@nestjs/microservices';
import { journalWriter } from './journal.js';

export const settings = JSON.parse(process.argv[2]);
export const record = journalWriter(settings.journal);

const log = (level) => (message) => record('log', { level, message: String(message) });
export const logger = { log: log('log'), warn: log('warn'), error: log('error') };

/** Decorates a controller. `handlers` lists the decorators of each method, which takes the payload and the context. */
export function controller(type, handlers) {
  for (const [name, decorators] of Object.entries(handlers)) {
    Payload()(type.prototype, name, 0);
    Ctx()(type.prototype, name, 1);
    const descriptor = Object.getOwnPropertyDescriptor(type.prototype, name);
    Object.defineProperty(type.prototype, name, Reflect.decorate(decorators, type.prototype, name, descriptor));
  }
  return Reflect.decorate([Controller()], type);
}

export function moduleOf(metadata) {
  return Reflect.decorate([Module(metadata)], class AppModule {});
}

/** Serves the parent's `ask`. This keeps the process alive. */
export function answer(functions) {
  process.on('message', async ({ id, question, args }) => {
    process.send({ id, answer: await functions[question](...args) }, () => {});
  });
}
