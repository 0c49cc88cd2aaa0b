import { payloadSchemaOf, type Contract } from '../contracts/contract.js';
import type { Schema } from '../contracts/schema.js';
import { destinationOf } from '../message/compose.js';
import type { ScheduleRule } from '../schedules/due-ticks.js';
import type { Topology } from '../topology/plan/topology.js';
import { messageOf } from '../util/errors.js';
import { toJsonSchemas, type JsonSchema } from './json-schema.js';

/** One thing that an application sends or handles. */
export interface Operation {
  name: string;
  action: 'send' | 'receive';
  exchange: string;
  /** For a handler, the key of its binding. */
  routingKey: string;
  /** Where a handler's messages wait. */
  queue?: string;
  /** Present if that queue is a stream. */
  stream?: { group?: string };
  expectsReply: boolean;
  contract?: Contract;
  cron?: ScheduleRule;
}

type Table = Record<string, object>;

const BINDING_VERSION = '0.3.0';
const SCHEMAS = '#/components/schemas';
const TICK_SCHEMA = {
  type: 'object',
  properties: { scheduledFor: { type: 'string', format: 'date-time' } },
  required: ['scheduledFor'],
};

/** AsyncAPI allows few characters in an id. */
function freeId(table: Table, name: string): string {
  const plain = name.replace(/[^\w.-]+/g, '_').replace(/^_+|_+$/g, '') || 'unnamed';
  let id = plain;
  for (let count = 2; id in table; count++) id = `${plain}-${count}`;
  return id;
}

/** An AsyncAPI address may not contain `#` or `?`, so wildcards are written as parameters in braces. */
function addressOf(routingKey: string, hasWildcards: boolean): { address: string | null; parameters?: Table } {
  const parameters: Table = {};
  const words = routingKey.split('.').map((word, index) => {
    if (!hasWildcards || (word !== '*' && word !== '#')) return /[#?{}]/.test(word) ? undefined : word;
    const name = `${word === '*' ? 'word' : 'words'}${index + 1}`;
    parameters[name] = { description: word === '*' ? 'Any one word' : 'Any number of words' };
    return `{${name}}`;
  });
  if (routingKey === '' || words.includes(undefined)) return { address: null };
  return { address: words.join('.'), ...(Object.keys(parameters).length > 0 && { parameters }) };
}

/** Builds an AsyncAPI 3 document, with one channel for each route. */
export class AsyncApiDocument {
  /** Why a contract appears with no schema. */
  readonly problems: string[] = [];
  private readonly channels: Table = {};
  private readonly operations: Table = {};
  private readonly schemas: Record<string, JsonSchema> = {};
  private readonly routes = new Map<string, { channel: string; reply?: string }>();

  constructor(
    private readonly info: { title: string; version: string },
    private readonly topology: Topology,
    operations: readonly Operation[],
  ) {
    // A route is described by its first operation, so operations with a contract come first.
    for (const operation of operations) if (operation.contract) this.routeOf(operation);
    for (const operation of operations) this.add(operation);
  }

  toJSON(): object {
    const { info, channels, operations, schemas } = this;
    return {
      asyncapi: '3.0.0',
      info,
      defaultContentType: 'application/json',
      channels,
      operations,
      components: { schemas },
    };
  }

  private add(operation: Operation): void {
    const { name, action, queue, stream, cron } = operation;
    const { channel, reply } = this.routeOf(operation);
    const on = (id: string): object => ({
      channel: { $ref: `#/channels/${id}` },
      messages: [{ $ref: `#/channels/${id}/messages/${id}` }],
    });
    this.operations[freeId(this.operations, name)] = {
      action,
      ...on(channel),
      reply: reply && { address: { location: '$message.header#/replyTo' }, ...on(reply) },
      bindings: action === 'receive' ? { amqp: { ack: true, bindingVersion: BINDING_VERSION } } : undefined,
      // A channel's binding names an exchange or a queue, never both.
      ...(stream ? { 'x-stream': queue, 'x-group': stream.group } : { 'x-queue': queue }),
      'x-schedule': cron && { cron: cron.timetable.cron, timeZone: cron.timetable.timeZone, missed: cron.missed },
    };
  }

  private routeOf({ exchange, routingKey, contract, cron, expectsReply }: Operation): {
    channel: string;
    reply?: string;
  } {
    const key = JSON.stringify([exchange, routingKey]);
    let route = this.routes.get(key);
    if (route) return route;
    const title = destinationOf({ exchange, routingKey });
    const planned = this.topology.exchanges.find(({ name }) => name === exchange);
    const channel = this.addChannel(
      `${exchange && `${exchange}.`}${routingKey}`,
      contract && payloadSchemaOf(contract),
      {
        ...addressOf(routingKey, planned?.type === 'topic'),
        title,
        description: contract?.description,
        bindings: { amqp: { ...this.bindingOf(exchange, routingKey), bindingVersion: BINDING_VERSION } },
      },
      cron && TICK_SCHEMA,
    );
    const response = contract?.kind === 'rpc' ? contract.response : undefined;
    const reply = expectsReply
      ? this.addChannel(`${channel}.reply`, response, { address: null, title: `reply from ${title}` })
      : undefined;
    this.routes.set(key, (route = { channel, reply }));
    return route;
  }

  private bindingOf(exchange: string, routingKey: string): object {
    if (exchange === '') {
      const { durable, exclusive, autoDelete } = this.topology.queues.find(({ name }) => name === routingKey) ?? {};
      return { is: 'queue', queue: { name: routingKey, durable, exclusive, autoDelete } };
    }
    const { type, durable, autoDelete } = this.topology.exchanges.find(({ name }) => name === exchange) ?? {};
    // AsyncAPI's AMQP binding has no value for a plugin's exchange type.
    return {
      is: 'routingKey',
      exchange: { name: exchange, type: type?.startsWith('x-') ? undefined : type, durable, autoDelete },
    };
  }

  private addChannel(
    name: string,
    schema: Schema | undefined,
    fields: { title: string } & Record<string, unknown>,
    fixedPayload?: object,
  ): string {
    const id = freeId(this.channels, name);
    this.channels[id] = {
      ...fields,
      messages: { [id]: { name: id, payload: schema ? this.addSchema(schema, id, fields.title) : fixedPayload } },
    };
    return id;
  }

  private addSchema(schema: Schema, name: string, title: string): object | undefined {
    try {
      const id = freeId(this.schemas, name);
      Object.assign(this.schemas, toJsonSchemas(schema, id, SCHEMAS));
      return { $ref: `${SCHEMAS}/${id}` };
    } catch (error) {
      this.problems.push(`The ${title} appears with no schema. ${messageOf(error)}`);
      return undefined;
    }
  }
}
