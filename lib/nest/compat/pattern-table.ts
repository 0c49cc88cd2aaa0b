import type { MessageHandler } from '@nestjs/microservices';
import { TopicIndex } from '../../broker/topic-index.js';
import type { QueueConsumerOptions } from '../../runtime/handler-options.js';
import type { PatternOptions } from '../../runtime/module-options.js';
import { optionsOf, type ExchangeOptions } from '../../topology/plan/options.js';
import { hasWildcard } from '../../topology/plan/plan-exchange.js';
import { aShortString, refuse, within } from '../../util/checks.js';
import type { Log } from '../../util/logger.js';
import { patternsOn } from '../internals.js';
import type { FoundMethod } from '../discovery/scan-methods.js';

/** Nest's handler for a pattern, which runs each of these methods. */
export interface PatternRoute {
  handler: MessageHandler;
  methods: FoundMethod[];
}

/** What the routes need of Nest's `Server`. */
export interface PatternServer {
  keyOf(pattern: unknown): string;
  /** Matches an object pattern in any key order. */
  handlerOf(pattern: string): MessageHandler | null;
}

/** AMQP's longest routing key. Nest matches no wildcard against a longer pattern either. */
const MAX_KEY_LENGTH = 255;

const isWildcard = (pattern: unknown): pattern is string => typeof pattern === 'string' && hasWildcard(pattern);

/**
 * Call it if the application has no `patterns` option and no other transport. A handler that names no transport only
 * gets a warning, because it may be meant for another process.
 */
export function reportUnservedPatterns(methods: readonly FoundMethod[], logger: Log): void {
  for (const { name, method } of methods.filter(({ patterns }) => patterns.length > 0)) {
    const problem = `${name}: nothing serves its pattern. Set patterns: { queue } in RabbitModule.forRoot.`;
    if (patternsOn(method)!.transport !== undefined) refuse(problem);
    logger.warn(problem);
  }
}

/** Which handler takes a pattern, and how the queue is bound so that the pattern arrives. */
export class PatternTable {
  private readonly routes = new Map<MessageHandler, PatternRoute>();
  private readonly wildcards = new TopicIndex<{ route: PatternRoute; order: number }>();
  private readonly exchange?: ExchangeOptions;
  /** A message from this exchange may only run the handler that its routing key matches. */
  private readonly checkedExchange?: string;

  constructor(
    private readonly server: PatternServer,
    private readonly options: PatternOptions,
    methods: readonly FoundMethod[],
  ) {
    const { name, bindings = [] } = optionsOf(options.queue);
    // As with Nest's `wildcards`, whose clients send to an exchange of the queue's name.
    const isImplied = bindings.length === 0 && methods.some(({ patterns }) => patterns.some(isWildcard));
    const exchange = options.exchange ?? (isImplied ? name : undefined);
    this.exchange = exchange === undefined ? undefined : optionsOf(exchange);
    this.checkedExchange = this.bindsKeys && bindings.length === 0 ? this.exchange?.name : undefined;
  }

  private get bindsKeys(): boolean {
    return this.exchange !== undefined && this.exchange.type !== 'fanout' && this.exchange.type !== 'headers';
  }

  optionsFor({ name, patterns }: FoundMethod): QueueConsumerOptions {
    const keys = this.bindsKeys ? patterns.map((pattern) => this.server.keyOf(pattern)) : undefined;
    within(name, () => keys?.forEach((key) => aShortString(key, 'A pattern that is bound to an exchange')));
    return { ...this.options, exchange: this.exchange, routingKey: keys };
  }

  /** Call it after the handler has been added to Nest's server. */
  add(pattern: unknown, method: FoundMethod): void {
    const handler = this.server.handlerOf(this.server.keyOf(pattern))!;
    const route = this.routes.get(handler) ?? { handler, methods: [] };
    route.methods.push(method);
    this.routes.set(handler, route);
    if (isWildcard(pattern)) this.wildcards.add(pattern, { route, order: this.routes.size });
  }

  /** The broker's topic permissions see only the key, so the body must not choose another handler. */
  find(pattern: string, message: { exchange: string; routingKey: string }): PatternRoute | undefined {
    const route = this.match(pattern);
    const isChecked = message.exchange === this.checkedExchange && message.routingKey !== pattern;
    return isChecked && route !== (this.match(message.routingKey) ?? route) ? undefined : route;
  }

  /** As in Nest, an exact pattern wins, and then the wildcard that was declared first. */
  private match(pattern: string): PatternRoute | undefined {
    const handler = this.server.handlerOf(pattern);
    const exact = handler ? this.routes.get(handler) : undefined;
    if (exact || pattern.length > MAX_KEY_LENGTH) return exact;
    return [...this.wildcards.match(pattern)].sort((a, b) => a.order - b.order)[0]?.route;
  }
}
