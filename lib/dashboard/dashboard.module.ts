import type { IncomingMessage, ServerResponse } from 'node:http';
import {
  All,
  Controller,
  Inject,
  Logger,
  Module,
  Req,
  Res,
  VERSION_NEUTRAL,
  type DynamicModule,
  type FactoryProvider,
  type ModuleMetadata,
  type OnApplicationShutdown,
  type OnModuleInit,
  type Type,
} from '@nestjs/common';
import { Management } from '../admin/queues/management.js';
import { Discovery } from '../nest/discovery/discovery.js';
import type { Runtime } from '../runtime/runtime.js';
import { aFunction, anything, isRecord, listOf, options, refuse, satisfies, within } from '../util/checks.js';
import { quote } from '../util/errors.js';
import { Dashboard } from './dashboard.js';
import type { Subject } from './monitor.js';
import type { DashboardAccess, DashboardRequest, RabbitDashboardOptions } from './options.js';

type Settings<Request = unknown> = Omit<RabbitDashboardOptions<Request>, 'path'>;

/** The options of `RabbitDashboardModule.registerAsync`. */
export interface RabbitDashboardAsyncOptions<Request = DashboardRequest> {
  /** Where the page is. It stands here because routes are made before the factory runs. */
  path: string;
  /** The modules that export what is injected. */
  imports?: ModuleMetadata['imports'];
  /** The providers to pass to `useFactory`. */
  inject?: FactoryProvider['inject'];
  /** Gives the other options of `register`. */
  useFactory(...providers: never[]): Settings<Request> | Promise<Settings<Request>>;
}

const ORIGIN = 'RabbitDashboardModule';
const MOUNT = Symbol('dashboard');

const checkAsync = options<RabbitDashboardAsyncOptions>(
  {
    path: satisfies('a path such as "queues"', (path) => typeof path === 'string' && /^[\w./~-]*$/.test(path)),
    imports: listOf(anything),
    inject: listOf(anything),
    useFactory: aFunction,
  },
  'path',
  'useFactory',
);

// `management` may hold a password, so its own check is one that does not quote it.
const checkSettings = options<Settings>({ authorize: aFunction, redact: aFunction, management: anything }, 'authorize');

function subjectsOf(runtimes: Runtime[], management: Settings['management'] = {}): Map<string, Subject> {
  const byName = new Map(runtimes.map((runtime) => [runtime.name ?? '', runtime]));
  const names = [...byName.keys()].sort();
  const only = (names.length === 1 && names[0]) || '';
  const urls = new Map(isRecord(management) ? Object.entries(management) : [[only, String(management)]]);
  for (const name of urls.keys())
    if (!byName.has(name)) refuse(`management must give a URL by connection: ${names.map(quote).join(', ')}.`);

  const subjectOf = (runtime: Runtime): Subject => {
    const url = urls.get(runtime.name ?? '');
    const { url: given = [], tls } = runtime.options;
    const broker = { url: [given].flat().filter((each) => /^amqps?:/i.test(each)), tls };
    return { runtime, application: runtime, management: url ? new Management({ url }, broker) : undefined };
  };
  const entries = Array.from(byName, ([name, runtime]) => [name, subjectOf(runtime)] as const);
  return new Map(entries.sort(([one], [other]) => names.indexOf(one) - names.indexOf(other)));
}

/** Express passes Node's own objects. Fastify wraps them. */
type PlatformRequest = (IncomingMessage | { raw: IncomingMessage }) & { body?: unknown };
type PlatformResponse = ServerResponse | { raw: ServerResponse; hijack(): void };

/** Joins a `Dashboard` to an application. */
class Mount implements OnModuleInit, OnApplicationShutdown {
  private made?: Dashboard;

  constructor(
    private readonly discovery: Discovery,
    private readonly settings: Settings,
  ) {}

  /** Every connection exists by now, and a mistake in the options stops the start. */
  onModuleInit(): Dashboard {
    const { management, redact } = this.settings;
    return (this.made ??= within(
      ORIGIN,
      () => new Dashboard(subjectsOf(this.discovery.runtimes(), management), new Logger('RabbitDashboard'), redact),
    ));
  }

  onApplicationShutdown(): void {
    this.made?.close();
  }

  /** It writes the response itself, because a global interceptor would wrap a value that it returned. */
  async serve(request: PlatformRequest, response: PlatformResponse): Promise<void> {
    const access = await this.accessOf(request);
    if ('hijack' in response) response.hijack();
    await this.onModuleInit().handle({
      request: 'httpVersion' in request ? request : request.raw,
      response: 'hijack' in response ? response.raw : response,
      body: request.body,
      access,
    });
  }

  /** What `authorize` throws goes to the application's exception filters. */
  private async accessOf(request: unknown): Promise<DashboardAccess | undefined> {
    const verdict = await this.settings.authorize(request);
    if (!verdict) return undefined;
    if (typeof verdict.user === 'string' && verdict.user !== '') return verdict;
    return refuse(`${ORIGIN}: authorize must return a false value or { user, canWrite }, where user is a name.`);
  }
}

function controllerAt(path: string): Type {
  @Controller({ path, version: VERSION_NEUTRAL })
  class RabbitDashboardController {
    constructor(@Inject(MOUNT) private readonly mount: Mount) {}

    @All()
    serve(@Req() request: object, @Res() response: object): Promise<void> {
      return this.mount.serve(request as PlatformRequest, response as PlatformResponse);
    }
  }
  return RabbitDashboardController;
}

/** Serves a page for the queues and dead letters of every connection, in an application on Express or Fastify. */
@Module({})
export class RabbitDashboardModule {
  /** With options that are known when the module is written. */
  static register<Request = DashboardRequest>(given: RabbitDashboardOptions<Request>): DynamicModule {
    const { path, ...settings } = { ...given };
    within(ORIGIN, () => checkSettings(settings, ''));
    return RabbitDashboardModule.registerAsync({ path, useFactory: () => settings });
  }

  /** With options from providers, such as the application's own service for sessions. */
  static registerAsync<Request = DashboardRequest>(given: RabbitDashboardAsyncOptions<Request>): DynamicModule {
    within(ORIGIN, () => checkAsync(given, ''));
    const { path, imports, inject = [] } = given;
    const useFactory = async (discovery: Discovery | undefined, ...providers: never[]): Promise<Mount> => {
      const settings = await given.useFactory(...providers);
      within(ORIGIN, () => checkSettings(settings, ''));
      return new Mount(discovery ?? refuse(`${ORIGIN} needs RabbitModule.forRoot.`), settings);
    };
    return {
      module: RabbitDashboardModule,
      imports,
      controllers: [controllerAt(path)],
      providers: [{ provide: MOUNT, inject: [{ token: Discovery, optional: true }, ...inject], useFactory }],
    };
  }
}
