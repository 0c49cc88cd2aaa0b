import type { Type } from '@nestjs/common';
import { MetadataScanner, type ModulesContainer } from '@nestjs/core';
import { classesOf, patternsOn } from '../internals.js';
import { declarationsOf, isHandler, type Declaration } from './declarations.js';
import { PATTERN_TRANSPORTS } from '../module/tokens.js';

/** A method that has one of our decorators or one of Nest's patterns. */
export interface FoundMethod {
  /** `Class.method`. */
  name: string;
  type: Type;
  key: string;
  method: object;
  isOnController: boolean;
  declarations: Declaration[];
  /** Nest hands this very object to the server with the method's handler, which is how the two are paired. */
  extras?: object;
  /** Its `@MessagePattern` or `@EventPattern` patterns, if RabbitMQ may serve them. */
  patterns: unknown[];
}

/** In the order in which Nest registers handlers. */
export function scanMethods(modules: ModulesContainer): FoundMethod[] {
  const scanner = new MetadataScanner();
  const found: FoundMethod[] = [];
  for (const { prototype, isController: isOnController } of classesOf(modules)) {
    for (const key of scanner.getAllMethodNames(prototype)) {
      const method = (prototype as Record<string, object>)[key]!;
      const declarations = declarationsOf(method);
      const marked = patternsOn(method);
      if (declarations.length === 0 && !marked) continue;
      const isPattern =
        marked && isOnController && !declarations.some(isHandler) && PATTERN_TRANSPORTS.includes(marked.transport);
      const type = prototype.constructor as Type;
      const patterns = isPattern ? marked.patterns : [];
      found.push({
        name: `${type.name}.${key}`,
        type,
        key,
        method,
        isOnController,
        declarations,
        extras: marked?.extras,
        patterns,
      });
    }
  }
  return found;
}
