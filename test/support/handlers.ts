import { Controller } from '@nestjs/common';
import { Ctx, Payload } from '@nestjs/microservices';
import type { RabbitContext } from 'nestjs-warren';

type Handle = (payload: any, context: RabbitContext) => unknown;

/** A controller named `Handlers` with one decorated method, for tests in which only the decorators' options differ. */
export function controllerWith(decorators: MethodDecorator | MethodDecorator[], handle: Handle = () => undefined) {
  return controllerOf({ handle: [[decorators].flat(), handle] });
}

/** The same with several methods. Decorators are listed top to bottom. */
export function controllerOf(methods: Record<string, [MethodDecorator | MethodDecorator[], Handle?]>) {
  @Controller()
  class Handlers {}

  for (const [name, [decorators, handle]] of Object.entries(methods)) {
    const value = (payload, context) => handle?.(payload, context);
    Object.defineProperty(Handlers.prototype, name, { value, writable: true, configurable: true });
    Payload()(Handlers.prototype, name, 0);
    Ctx()(Handlers.prototype, name, 1);
    const descriptor = Object.getOwnPropertyDescriptor(Handlers.prototype, name);
    Object.defineProperty(
      Handlers.prototype,
      name,
      Reflect.decorate([decorators].flat(), Handlers.prototype, name, descriptor),
    );
  }
  return Handlers;
}

/** A handler that notes each call, and then does what `then` does. */
export function recorder(then?: Handle) {
  const calls: { payload: any; context: RabbitContext }[] = [];
  const handle = (payload, context: RabbitContext) => {
    calls.push({ payload, context });
    return then?.(payload, context);
  };
  return Object.assign(handle, { calls, payloads: () => calls.map(({ payload }) => payload) });
}

export function fail(error: unknown = new Error('boom')): never {
  throw error;
}

export const range = (length: number) => Array.from({ length }, (_, index) => index);
