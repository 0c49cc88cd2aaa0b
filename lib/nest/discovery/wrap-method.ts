import { types } from 'node:util';

export type Method = (this: object, ...args: unknown[]) => unknown;

export const isAsyncGenerator = (method: object): boolean =>
  types.isGeneratorFunction(method) && types.isAsyncFunction(method);

/**
 * Copies a method's metadata, name and length to its wrapper. Nest stores routes, patterns and enhancers on the
 * method's function.
 */
export function copyMethodMetadata(original: Method, wrapper: Method): Method {
  for (const key of Reflect.getOwnMetadataKeys(original))
    Reflect.defineMetadata(key, Reflect.getOwnMetadata(key, original), wrapper);
  const { name, length } = original;
  return Object.defineProperties(wrapper, { name: { value: name }, length: { value: length } });
}
