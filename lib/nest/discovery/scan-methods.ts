import type { Type } from '@nestjs/common';
import { MetadataScanner, type ModulesContainer } from '@nestjs/core';
import { hostsOf, patternsOn, type Host } from '../internals.js';
import { declarationsOf, isHandler, type Declaration } from './declarations.js';
import { PATTERN_TRANSPORTS } from '../module/tokens.js';

/** A method that has one of our decorators or one of Nest's patterns. */
export interface FoundMethod {
  /** Distinguishes it from the same method on another controller, or on another class with the same name. */
  id: number;
  /** `Class.method`. */
  name: string;
  type: Type;
  key: string;
  method: (...args: never[]) => unknown;
  host: Host;
  declarations: Declaration[];
  /** Its `@MessagePattern` or `@EventPattern` patterns, if RabbitMQ may serve them. */
  patterns: unknown[];
}

/** In the order in which Nest registers handlers. */
export function scanMethods(modules: ModulesContainer): FoundMethod[] {
  const scanner = new MetadataScanner();
  const found: FoundMethod[] = [];
  for (const host of hostsOf(modules)) {
    const { prototype } = host;
    for (const key of scanner.getAllMethodNames(prototype)) {
      const method = (prototype as Record<string, FoundMethod['method']>)[key]!;
      const declarations = declarationsOf(method);
      const marked = patternsOn(method);
      if (declarations.length === 0 && !marked) continue;
      const isPattern =
        marked && host.isController && !declarations.some(isHandler) && PATTERN_TRANSPORTS.includes(marked.transport);
      const type = prototype.constructor as Type;
      const patterns = isPattern ? marked.patterns : [];
      found.push({
        id: found.length,
        name: `${type.name}.${key}`,
        type,
        key,
        method,
        host,
        declarations,
        patterns,
      });
    }
  }
  return found;
}
