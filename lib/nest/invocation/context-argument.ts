import { Ctx, Payload } from '@nestjs/microservices';
import type { FoundMethod } from '../discovery/scan-methods.js';
import type { Method } from '../discovery/wrap-method.js';
import { parametersOf } from '../internals.js';

/**
 * `@DelayedPublish` finds the transaction of `@Inbox` through the context, which the method may not have asked for. So
 * Nest is told to pass it after the method's own parameters. `owner` is the prototype that defines the method.
 */
export function ensureContextArgument({ type, key, method, declarations }: FoundMethod, owner: object): void {
  const has = (wanted: string): boolean => declarations.some(({ decorator }) => decorator === wanted);
  if (!has('Inbox') || !has('DelayedPublish')) return;
  const taken = parametersOf(type, key).map(({ index }) => index + 1);
  // Nest passes the payload by default only to a method that has no decorated parameter.
  if (taken.length === 0) Payload()(owner, key, 0);
  const declared = (Reflect.getMetadata('design:paramtypes', owner, key) as unknown[] | undefined) ?? [];
  Ctx()(owner, key, Math.max(1, declared.length, (method as Method).length, ...taken));
}
