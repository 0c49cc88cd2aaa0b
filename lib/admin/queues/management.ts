// RabbitMQ's HTTP API, which lists what AMQP can only be asked about by name.
import { once } from 'node:events';
import http, { type IncomingMessage } from 'node:http';
import https from 'node:https';
import { unescape } from 'node:querystring';
import { text } from 'node:stream/consumers';
import type { ConnectionOptions } from 'node:tls';
import { parseAmqpUrl } from '../../broker/amqp/amqp-url.js';
import type { BindingDefinition } from '../../broker/port.js';
import type { FieldTable } from '../../message/message.js';
import { partitionNames } from '../../message/stored-format.js';
import { refuse } from '../../util/checks.js';
import { DEFAULTS } from '../../util/defaults.js';
import { ConnectionError, messageOf, quote, TopologyError } from '../../util/errors.js';

/** The counts lag by seconds, and are absent where the broker collects no statistics. */
export interface ListedQueue {
  name: string;
  type?: string;
  exclusive?: boolean | null;
  arguments: FieldTable;
  /** The broker's own choice among the policies. */
  policy?: string | null;
  messages_ready?: number;
  messages_unacknowledged?: number;
  consumers?: number;
}

export interface ListedBinding extends BindingDefinition {
  /** Tells it from others between the same ends. */
  id: string;
}

interface WireBinding extends Pick<BindingDefinition, 'source' | 'destination' | 'arguments'> {
  destination_type: BindingDefinition['destinationType'];
  routing_key: string;
  properties_key: string;
}

/** The user may not see this, though the login may be right. */
export class NotAuthorised extends ConnectionError {}

export class Management {
  readonly vhost: string;
  /** The login that connects over AMQP, which limits are set for. */
  readonly user: string;
  /** Without the login. */
  readonly base: string;
  private readonly login: string;

  constructor(
    given: { url: string; vhost?: string },
    private readonly broker: { url?: string | readonly string[]; tls?: Pick<ConnectionOptions, 'ca' | 'cert' | 'key'> },
  ) {
    const url = URL.canParse(given.url) ? new URL(given.url) : undefined;
    // As in a broker URL, an "@" past the host is the end of a password.
    if (!url || !/^https?:$/.test(url.protocol) || `${url.pathname}${url.search}${url.hash}`.includes('@'))
      refuse('management must look like http://host:15672, or https://user:password@host with both percent-encoded.');
    const [first] = [broker.url ?? []].flat();
    const amqp = first ? parseAmqpUrl(first) : undefined;
    this.vhost = amqp?.vhost ?? given.vhost ?? '/';
    if ((given.vhost ?? this.vhost) !== this.vhost)
      refuse(`vhost differs from that of the broker URL, which is ${quote(this.vhost)}.`);

    const own = url.username ? { username: unescape(url.username), password: unescape(url.password) } : amqp;
    this.user = amqp?.username ?? own?.username ?? 'guest';
    this.login = `${own?.username ?? 'guest'}:${own?.password ?? 'guest'}`;
    this.base = `${url.origin}${url.pathname.replace(/\/(api\/?)?$/, '')}`;
  }

  /** What the virtual host has of one kind. */
  list<Item>(kind: 'exchanges' | 'policies' | 'operator-policies' | 'vhost-limits' | 'queues' | 'bindings') {
    return this.get<Item>(kind, this.vhost);
  }

  /** Without the default exchange's, which every queue has, and the one that a partitioned queue keeps for itself. */
  async bindings(): Promise<ListedBinding[]> {
    return (await this.list<WireBinding>('bindings'))
      .filter(({ source, destination }) => source !== '' && source !== partitionNames(destination).unhashed)
      .map((binding) => ({
        source: binding.source,
        destination: binding.destination,
        destinationType: binding.destination_type,
        routingKey: binding.routing_key,
        arguments: binding.arguments,
        id: binding.properties_key,
      }));
  }

  /** By its id, since JSON does not tell the types of its arguments. */
  async unbind({ source, destinationType, destination, id }: ListedBinding): Promise<void> {
    // In a path, "." and ".." are steps. The broker decodes an id once more than the path, so its dots can be escaped.
    const escaped = id.replaceAll('.', '%2E');
    const kind = destinationType === 'queue' ? 'q' : 'e';
    await this.call('DELETE', ['bindings', this.vhost, 'e', source, kind, destination, escaped]);
  }

  async get<Item>(...path: string[]): Promise<Item[]> {
    const body = await this.call('GET', path);
    if (!body.startsWith('[')) throw new ConnectionError(`${this.base} does not answer as RabbitMQ's management API.`);
    return JSON.parse(body) as Item[];
  }

  private async call(method: string, path: string[]): Promise<string> {
    const { status, body } = await this.send(method, path).catch((cause: unknown) => {
      throw new ConnectionError(`Cannot reach the management API at ${this.base}: ${messageOf(cause)}.`, { cause });
    });
    if (status < 300) return body;
    const answer = `The management API at ${this.base} answered ${status} for ${path[0]} in the virtual host ${quote(this.vhost)}.`;
    if (status === 401 || status === 403)
      throw new NotAuthorised(`${answer} Check the login, and that it has the management tag and permissions there.`);
    if (status === 404) throw new TopologyError(`${answer} Check the URL and the virtual host.`);
    throw new ConnectionError(status < 500 ? `${answer} Check the URL.` : answer);
  }

  /** Not `fetch`, which takes no certificates. No redirect is followed, so the login goes nowhere else. */
  private async send(method: string, path: string[]): Promise<{ status: number; body: string }> {
    const { ca, cert, key } = this.broker.tls ?? {};
    const { request } = this.base.startsWith('https:') ? https : http;
    const url = `${this.base}/api/${path.map(encodeURIComponent).join('/')}`;
    const signal = AbortSignal.timeout(DEFAULTS.publishTimeout);
    const sent = request(url, { method, auth: this.login, ca, cert, key, signal, agent: false }).end();
    const [response] = (await once(sent, 'response')) as [IncomingMessage];
    return { status: response.statusCode!, body: await text(response) };
  }
}
