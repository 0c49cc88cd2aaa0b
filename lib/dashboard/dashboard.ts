import type { IncomingMessage, ServerResponse } from 'node:http';
import { DeadLettersBusyError } from '../admin/dead-letters/lock.js';
import type { Redact } from '../admin/dead-letters/letter-index.js';
import { ConfigurationError, ConnectionError, messageOf, printable, quote, RabbitError } from '../util/errors.js';
import { framesOf, type Log } from '../util/logger.js';
import type { Results } from './api.js';
import { loadAssets, PAGE } from './assets.js';
import { answer, HttpError, readJson, requireSameOrigin, send } from './http.js';
import { Indexes, type Tracker } from './indexes.js';
import { DeadLetterActions } from './dead-letter-actions.js';
import { Monitor, type Subject } from './monitor.js';
import type { DashboardAccess } from './options.js';
import { actionOf, filtersIn, lastChangeIn, wholeNumberIn } from './requests.js';

export interface Exchange {
  request: IncomingMessage;
  response: ServerResponse;
  /** Absent for someone who has been refused. */
  access: DashboardAccess | undefined;
  /** The body, if a framework has read it already. */
  body?: unknown;
}

interface Connection {
  monitor: Monitor;
  indexes: Indexes;
}

const NO_ACCESS = 'You do not have access to this dashboard. If your session has ended, sign in again.';
const PLAIN = 'text/plain; charset=utf-8';

/** Answers every request of the dashboard, at one address and with no framework. It keeps nothing about a person. */
export class Dashboard {
  private readonly connections = new Map<string, Connection>();
  private assets?: ReturnType<typeof loadAssets>;

  /** `subjects` are by the connection's name. */
  constructor(
    subjects: Map<string, Subject>,
    private readonly log: Log,
    redact?: Redact,
  ) {
    for (const [name, subject] of subjects) {
      const indexes = new Indexes(subject.runtime, redact);
      this.connections.set(name, { indexes, monitor: new Monitor(subject, (holder) => indexes.isBeingRead(holder)) });
    }
  }

  /** Resolves once the answer has begun. */
  async handle(exchange: Exchange): Promise<void> {
    const { request, response, access } = exchange;
    const params = new URLSearchParams(/\?.*/s.exec(request.url ?? '')?.[0]);
    if (params.has('api')) {
      const tracker: Tracker = {};
      const explain = (error: unknown): HttpError => this.explain(error);
      return answer(response, this.call(exchange, params, tracker), () => tracker.progress, explain);
    }
    if (!access) return send(response, 403, PLAIN, NO_ACCESS);
    if (request.method !== 'GET' && request.method !== 'HEAD') return send(response, 405, PLAIN, 'Use GET.');
    const name = params.get('asset');
    if (name === null) return send(response, 200, 'text/html; charset=utf-8', PAGE);

    const asset = (await (this.assets ??= loadAssets())).get(name);
    if (!asset) return send(response, 404, PLAIN, 'There is no such file.');
    if (!/\bgzip\b/.test(request.headers['accept-encoding'] ?? '')) return send(response, 200, asset.type, asset.text);
    send(response, 200, asset.type, asset.gzipped, { 'content-encoding': 'gzip' });
  }

  close(): void {
    for (const { indexes } of this.connections.values()) indexes.close();
  }

  private async call(exchange: Exchange, params: URLSearchParams, tracker: Tracker): Promise<Results[keyof Results]> {
    const { request, access, body } = exchange;
    if (!access) throw new HttpError(403, NO_ACCESS);
    requireSameOrigin(request.headers);
    const name = params.get('api');
    const method = name === 'action' ? 'POST' : 'GET';
    if (request.method !== method) throw new HttpError(405, `Use ${method}.`);
    const canWrite = access.canWrite === true;

    switch (name) {
      case 'session':
        return { user: access.user, canWrite, connections: [...this.connections.keys()] };
      case 'overview':
        return this.connectionIn(params).monitor.snapshot();
      case 'topology':
        return this.connectionIn(params).monitor.diagram.get();
      case 'letters':
        return (await this.actionsFor(params, tracker)).list(filtersIn(params), wholeNumberIn(params, 'offset'));
      case 'letter':
        return (await this.actionsFor(params, tracker)).letter(params.get('id') ?? '', params.has('whole'));
      case 'action': {
        if (!canWrite) throw new HttpError(403, 'Your access is read-only.');
        const action = actionOf(await readJson(request, body));
        return (await this.actionsFor(params, tracker)).act(action, access.user, this.log);
      }
      default:
        throw new HttpError(404, 'There is no such call. Reload the page.');
    }
  }

  private connectionIn(params: URLSearchParams): Connection {
    const name = params.get('connection') ?? [...this.connections.keys()][0] ?? '';
    const connection = this.connections.get(name);
    if (!connection) throw new HttpError(404, `There is no connection ${quote(name)}.`);
    return connection;
  }

  private async actionsFor(params: URLSearchParams, tracker: Tracker): Promise<DeadLetterActions> {
    const { monitor, indexes } = this.connectionIn(params);
    const name = params.get('queue') ?? '';
    const outage = monitor.letterSources.has(name) ? undefined : (await monitor.snapshot()).outage;
    if (outage !== undefined) throw new HttpError(503, `The broker cannot be reached. ${outage}`);
    const source = monitor.letterSources.get(name);
    if (!source) throw new HttpError(404, `This dashboard knows no dead-letter queue for ${quote(name)}.`);
    return new DeadLetterActions(indexes, source, lastChangeIn(params), tracker);
  }

  private explain(error: unknown): HttpError {
    if (error instanceof HttpError) return error;
    if (error instanceof DeadLettersBusyError) return new HttpError(409, error.message);
    if (error instanceof ConfigurationError) return new HttpError(400, error.message);
    if (error instanceof RabbitError) return new HttpError(error instanceof ConnectionError ? 503 : 409, error.message);
    this.log.error(`A request of the dashboard failed: ${printable(messageOf(error))}`, framesOf(error));
    return new HttpError(500, "Something went wrong. The application's log has the details.");
  }
}
