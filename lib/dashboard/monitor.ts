import { hostname } from 'node:os';
import { isLockedElsewhere } from '../admin/dead-letters/lock.js';
import { diagramOf, failureTargetsOf, listTopology, type Diagram } from '../admin/queues/diagram.js';
import type { Management } from '../admin/queues/management.js';
import { overviewOf, type Overview } from '../admin/queues/overview.js';
import { problemsOf, problemsOfOutbox } from '../admin/queues/problems.js';
import { Survey } from '../admin/queues/survey.js';
import { deadLetterQueueOf } from '../message/stored-format.js';
import { RabbitHealthIndicator } from '../runtime/health.js';
import type { Runtime } from '../runtime/runtime.js';
import { mergeTopologies } from '../topology/plan/topology.js';
import { ConnectionError, messageOf, quote, RabbitError } from '../util/errors.js';
import { realNow } from '../util/real-time.js';
import { DASHBOARD, SURVEY } from '../util/tuning/admin.js';
import { ignore, settlesWithin } from '../util/waiting.js';
import type { Figures, LetterSource, Snapshot } from './api.js';
import { notesOn, streamNotesOn } from './notes.js';

/** One connection as the dashboard sees it. */
export interface Subject {
  /** It talks to the broker. Inside an application it is also `application`. */
  runtime: Runtime;
  application?: Runtime;
  management?: Management;
  /** The application's database cannot be used. */
  skipsOutbox?: boolean;
}

type Problems = Figures['problems'];

/** Runs `work` once at a time, and gives its outcome to every caller until that is too old. */
class Shared<T> {
  private last?: { outcome: Promise<T>; until: number };

  constructor(private readonly work: () => Promise<T>) {}

  get(): Promise<T> {
    if (this.last && realNow() < this.last.until) return this.last.outcome;
    const last = (this.last = { outcome: this.work(), until: Infinity });
    void last.outcome.catch(ignore).then(() => (last.until = realNow() + DASHBOARD.countsTtl));
    return last.outcome;
  }
}

/** Counts one connection's queues when a page asks. However many pages are open, the broker sees the load of one. */
export class Monitor {
  /** Every source that has been seen, by name. No other queue can be browsed or emptied. */
  readonly letterSources = new Map<string, LetterSource>();
  readonly diagram = new Shared(() => this.draw());
  private readonly figures = new Shared(() => this.measure());
  private readonly surveys: Record<Figures['scope'], Survey>;

  /** `isBeingRead` says whether this instance holds a queue's dead letters, which the broker then does not count. */
  constructor(
    private readonly subject: Subject,
    private readonly isBeingRead: (holder: string) => boolean,
  ) {
    const { runtime, application, management } = subject;
    const { connector, topology } = runtime.services;
    this.surveys = {
      application: new Survey({ application, connector }, topology.names.namespace),
      'virtual host': new Survey({ application, connector, management }, topology.names.namespace),
    };
  }

  async snapshot(): Promise<Snapshot> {
    const { pair, problem, status } = this.subject.runtime.services.connector;
    if (!pair) return { outage: problem?.message ?? `The connection is ${status}.` };
    const figures = this.figures.get();
    if (!(await settlesWithin(SURVEY.timeout, figures.catch(ignore)))) return { outage: 'It does not answer.' };
    try {
      return { figures: await figures };
    } catch (error) {
      if (!(error instanceof ConnectionError)) throw error;
      return { outage: error.message };
    }
  }

  private async measure(): Promise<Figures> {
    const { runtime, application } = this.subject;
    const [{ overview, scope, problems: ofSurvey }, { outbox, problems: ofOutbox }] = await Promise.all([
      this.survey(),
      this.measureOutbox(),
    ]);
    const letterSources = await this.noteLetterSources(overview);
    const consumed = new Set(runtime.consumers.queues);
    const queues = overview.queues.map((queue) => ({
      ...queue,
      notes: [...streamNotesOn(queue), ...(consumed.has(queue.name) ? notesOn(runtime.consumers.get(queue.name)) : [])],
    }));
    const ofNotes = queues.flatMap(({ name, notes }) =>
      notes
        .filter(({ tone }) => tone === 'problem')
        .map(({ detail, isLocal }) => ({ ...stalled(`${quote(name)}: ${detail}`), queue: name, isLocal })),
    );
    const { blocked, delays } = new RabbitHealthIndicator(runtime).check().rabbitmq;
    const problems = [
      ...(blocked ? [stalled('The broker is short of memory or disk, and takes no publishes.')] : []),
      ...ofSurvey,
      ...ofOutbox,
      ...ofNotes,
      ...problemsOf(overview),
    ].sort((one, other) => Number(other.kind === 'stalled') - Number(one.kind === 'stalled'));
    const instance =
      runtime === application
        ? { name: hostname(), consumes: consumed.size, isRelaying: delays.relaying, oldestDue: delays.oldestAge }
        : undefined;
    return { scope, problems, queues, namespaces: overview.namespaces, letterSources, outbox, instance };
  }

  /** A management API that is down must not hide the application's own queues. */
  private async survey(): Promise<{ overview: Overview; scope: Figures['scope']; problems: Problems }> {
    const { application, management } = this.subject;
    const take = async (scope: Figures['scope'], problems: Problems = []) => ({
      overview: overviewOf(await this.surveys[scope].take(), application, scope),
      scope,
      problems,
    });
    if (!management) return take('application');
    return take('virtual host').catch((error: unknown) => {
      if (!application || !(error instanceof RabbitError)) throw error;
      return take('application', [stalled(`${error.message} Only this application's queues are shown.`)]);
    });
  }

  private async measureOutbox(): Promise<Pick<Figures, 'outbox' | 'problems'>> {
    const { runtime, application, skipsOutbox } = this.subject;
    if (skipsOutbox) return { problems: [] };
    try {
      // A running application measures it anyway.
      const { outbox: known, message } = new RabbitHealthIndicator(runtime).check().rabbitmq;
      const outbox = known && !message ? known : await application?.database?.measureOutbox();
      return { outbox, problems: outbox ? [...problemsOfOutbox(outbox)] : [] };
    } catch (error) {
      return { problems: [stalled(messageOf(error))] };
    }
  }

  /** Also puts back into `overview` the counts of the queues that are being read. */
  private async noteLetterSources({ queues, namespaces }: Overview): Promise<LetterSource[]> {
    const { topology, connector } = this.subject.runtime.services;
    const { namespace, parked } = topology.names;
    const sources: LetterSource[] = [];
    const note = async (name: string, holder: string, counted: number | null): Promise<number | null> => {
      const last = this.letterSources.get(name)?.count;
      const hasFallen = counted !== null && counted < (last ?? 0);
      const isHeld =
        this.isBeingRead(holder) || (hasFallen && connector.pair && (await isLockedElsewhere(connector.pair, holder)));
      const count = (isHeld ? last : undefined) ?? counted;
      const source = { name, holder, count, isShared: holder !== name && holder !== deadLetterQueueOf(name) };
      sources.push(source);
      this.letterSources.set(name, source);
      return count;
    };
    for (const queue of queues)
      if (queue.deadLetterQueue !== null)
        queue.deadLetters = await note(queue.name, queue.deadLetterQueue, queue.deadLetters);
    const own = namespaces.find((each) => each.namespace === namespace);
    if (own && (own.parked || this.letterSources.has(parked))) own.parked = await note(parked, parked, own.parked);
    return sources;
  }

  private async draw(): Promise<Diagram> {
    const { runtime, application, management } = this.subject;
    const plan = application?.services.topology.plan ?? mergeTopologies();
    const listing = management && listTopology(management, plan);
    // The overview reports a management API that is down.
    const topology = (await (application ? listing?.catch(ignore) : listing)) ?? plan;
    const { names } = (application ?? runtime).services.topology;
    return diagramOf(topology, names, application && failureTargetsOf(application), application?.consumers.plans);
  }
}

const stalled = (text: string): Problems[number] => ({ kind: 'stalled', text });
