import type { InjectionToken } from '@nestjs/common';
import type { ModuleRef } from '@nestjs/core';
import { isContract, type Contract } from '../../contracts/contract.js';
import { isRecord, refuse } from '../../util/checks.js';
import { ConfigurationError, messageOf } from '../../util/errors.js';

/** Options that come from providers, such as `ConfigService`. */
export interface OptionsFactory<Options> {
  /** The providers to pass to `useFactory`. */
  inject?: readonly InjectionToken[];
  /** Runs once, at start-up. */
  useFactory(...providers: never[]): Options | Promise<Options>;
}

const HANDLER_DECORATORS = [
  'QueueConsumer',
  'StreamConsumer',
  'DeadLetterConsumer',
  'RpcHandler',
  'CronConsumer',
] as const;
export type HandlerDecorator = (typeof HANDLER_DECORATORS)[number];

/** What a decorator records. It is validated at start-up, where an error can name the class and the method. */
export interface Declaration {
  decorator: HandlerDecorator | 'DeadLetter' | 'DelayedPublish' | 'Inbox';
  options: unknown;
  contract?: Contract;
}

/** Options, or a factory of them. */
export type Given<Options> = Options | OptionsFactory<Options>;

/** A decorator that can only be applied to methods of type `Method`. */
export type DecoratorOf<Method> = (prototype: object, key: string | symbol, descriptor: { value?: Method }) => void;

/** A decorator's arguments: a contract and options, or options alone. */
export const argumentsOf = (first: unknown, second: unknown): Pick<Declaration, 'contract' | 'options'> =>
  isContract(first) ? { contract: first, options: second ?? {} } : { options: first };

/** The property through which `@DelayedPublish` finds its instance's application. */
export const DISCOVERY = Symbol('nestjs-warren:discovery');

const DECLARATIONS = 'nestjs-warren:declarations';

/** Kept on the method's function or on the class, where Nest keeps its own. */
export const declarationsOf = (holder: object): Declaration[] =>
  (Reflect.getMetadata(DECLARATIONS, holder) as Declaration[] | undefined) ?? [];

export function declare(holder: object, declaration: Declaration): void {
  const own = (Reflect.getOwnMetadata(DECLARATIONS, holder) as Declaration[] | undefined) ?? [];
  Reflect.defineMetadata(DECLARATIONS, [declaration, ...own], holder);
}

const BY_KEY = 'nestjs-warren:declarations-by-key';

/** The declarations on this prototype's own methods, even if another decorator has since replaced a method. */
export const declarationsByKey = (prototype: object): [key: string | symbol, declaration: Declaration][] =>
  (Reflect.getOwnMetadata(BY_KEY, prototype) as [string, Declaration][] | undefined) ?? [];

export function declareOnMethod(
  prototype: object,
  key: string | symbol,
  method: object,
  declaration: Declaration,
): void {
  declare(method, declaration);
  Reflect.defineMetadata(BY_KEY, [...declarationsByKey(prototype), [key, declaration]], prototype);
}

export const isHandler = (declaration: Declaration): declaration is Declaration & { decorator: HandlerDecorator } =>
  HANDLER_DECORATORS.some((name) => name === declaration.decorator);

export async function resolveOptions(given: unknown, moduleRef: ModuleRef, origin: string): Promise<unknown> {
  if (!isRecord(given) || !('useFactory' in given)) return given;
  const { inject = [], useFactory, ...others } = given as unknown as OptionsFactory<unknown>;
  if (Object.keys(others).length > 0)
    refuse(
      `${origin}: return ${Object.keys(others).join(', ')} from useFactory; other options cannot be set beside it.`,
    );
  try {
    return await useFactory(...inject.map((token) => moduleRef.get<never, never>(token, { strict: false })));
  } catch (cause) {
    throw new ConfigurationError(`${origin}: useFactory could not give the options. ${messageOf(cause)}`, { cause });
  }
}
