// Rejects uses of decorators that Nest or this library would otherwise silently ignore.
import type { ModulesContainer } from '@nestjs/core';
import { refuse } from '../../util/checks.js';
import { hostsOf, isHttpRoute, parametersOf, patternsOn } from '../internals.js';
import { declarationsByKey, declarationsOf, isHandler, type Declaration } from './declarations.js';
import type { FoundMethod } from './scan-methods.js';

/**
 * Rejects a decorator that replaces a method without copying its metadata. The guards below it would be lost too, so
 * the method must not run.
 */
export function checkWrappers(modules: ModulesContainer): void {
  for (const { prototype } of hostsOf(modules)) {
    const overridden = new Set<string | symbol>();
    for (let owner: object | null = prototype; owner; owner = Reflect.getPrototypeOf(owner)) {
      for (const [key, declaration] of declarationsByKey(owner)) {
        const method: unknown = Object.getOwnPropertyDescriptor(owner, key)?.value;
        if (overridden.has(key) || (typeof method === 'function' && declarationsOf(method).includes(declaration)))
          continue;
        refuse(
          `${prototype.constructor.name}.${String(key)}: a decorator above @${declaration.decorator} replaces the method and drops its metadata. Move that decorator below the others.`,
        );
      }
      for (const key of Reflect.ownKeys(owner)) overridden.add(key);
    }
  }
}

/** golevelup passes the raw message and the headers by position, and Nest would leave them undefined. */
function checkParameters({ name, type, key, method }: FoundMethod): void {
  if (isHttpRoute(method)) return;
  const parameters = parametersOf(type, key);
  const filled = Math.max(0, ...parameters.map(({ index }) => index)) + 1;
  const empty = parameters.find(({ isForHttp }) => isForHttp)?.index ?? filled;
  if (empty < Math.max(filled, method.length)) {
    refuse(
      `${name}: its parameter ${empty + 1} would get no value. Mark the payload with Nest's @Payload(), and take headers and properties from @Ctx(). For a parameter that only direct calls pass, give it a default value.`,
    );
  }
}

const countOf = ({ declarations }: FoundMethod, wanted: Declaration['decorator']): number =>
  declarations.filter(({ decorator }) => decorator === wanted).length;

function checkHandler(found: FoundMethod): void {
  const { name, method, declarations } = found;
  const handler = declarations.find(isHandler);
  if (!handler) return;
  if (patternsOn(method)) {
    refuse(
      `${name}: @${handler.decorator} cannot share a method with @MessagePattern or @EventPattern. Give each its own.`,
    );
  }
  checkParameters(found);
}

function checkModifiers(found: FoundMethod): void {
  const { name } = found;
  const isConsumer =
    countOf(found, 'QueueConsumer') +
      countOf(found, 'StreamConsumer') +
      countOf(found, 'DeadLetterConsumer') +
      countOf(found, 'CronConsumer') >
    0;
  const isRpc = countOf(found, 'RpcHandler') > 0;

  const inboxes = countOf(found, 'Inbox');
  if (inboxes > 1) refuse(`${name}: @Inbox is applied twice. Remove one.`);
  if (inboxes > 0 && (!isConsumer || isRpc))
    refuse(`${name}: @Inbox needs @QueueConsumer or @DeadLetterConsumer on the same method, and no @RpcHandler.`);

  const deadLetters = countOf(found, 'DeadLetter');
  if (deadLetters > 1) refuse(`${name}: @DeadLetter is applied twice. Remove one.`);
  if (deadLetters === 0 || isConsumer) return;
  if (isRpc) refuse(`${name}: @DeadLetter does nothing on an @RpcHandler, whose failures go to its caller. Remove it.`);
  if (found.patterns.length === 0)
    refuse(`${name}: @DeadLetter needs @QueueConsumer, @DeadLetterConsumer or @EventPattern on the same method.`);
}

export function checkPlacement(all: readonly FoundMethod[]): void {
  for (const found of all) {
    checkHandler(found);
    checkModifiers(found);
  }
}
