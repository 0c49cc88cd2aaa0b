import type { ModuleRef, ModulesContainer } from '@nestjs/core';
import { checkUse, type Contract } from '../../contracts/contract.js';
import type { ContextJob } from '../../consuming/context.js';
import { routedOptions } from '../../runtime/contract-options.js';
import { refuse, within, type Check } from '../../util/checks.js';
import { quote } from '../../util/errors.js';
import type { DeadLetterOptions } from '../../consuming/outcome/options.js';
import { declarationsOf, resolveOptions, type Declaration } from './declarations.js';
import {
  checkDeadLetter,
  checkDeadLetterConsumer,
  checkDelayedPublish,
  checkQueueConsumer,
  checkRpcHandler,
  type ConnectionChoice,
  type DeadLetterConsumerOptions,
  type DelayedPublishOptions,
  type QueueConsumerOptions,
  type RpcHandlerOptions,
} from '../../runtime/handler-options.js';
import {
  checkCronConsumer,
  resolveCron,
  type CronConsumerOptions,
  type ResolvedCronOptions,
} from '../../runtime/cron-options.js';
import { checkInbox, type AttachedDatabase, type InboxOptions } from '../../runtime/database.js';
import type { RabbitModuleOptions } from '../../runtime/module-options.js';
import { publishResult } from '../../runtime/publish-result.js';
import type { Declared, Runtime } from '../../runtime/runtime.js';
import { checkStreamConsumer, routedStreamOptions, type StreamConsumerOptions } from '../../runtime/stream-options.js';
import { tokenOf } from '../../runtime/tokens.js';
import { isImportedByRoot, serversOf } from '../internals.js';
import { checkPlacement, checkWrappers } from './check-methods.js';
import { scanMethods, type FoundMethod } from './scan-methods.js';

interface OptionsByDecorator {
  QueueConsumer: QueueConsumerOptions;
  StreamConsumer: StreamConsumerOptions;
  DeadLetterConsumer: DeadLetterConsumerOptions;
  CronConsumer: ResolvedCronOptions;
  RpcHandler: RpcHandlerOptions;
  DelayedPublish: DelayedPublishOptions;
}

/** A decorator with its options resolved and checked. */
export type Resolved = {
  [Name in keyof OptionsByDecorator]: { decorator: Name; options: OptionsByDecorator[Name]; contract?: Contract };
}[keyof OptionsByDecorator];

export interface ResolvedMethod extends FoundMethod {
  resolved: Resolved[];
  deadLetter?: DeadLetterOptions;
  classDeadLetter?: DeadLetterOptions;
  inbox?: InboxOptions;
}

const CHECKS: Record<Declaration['decorator'], Check> = {
  QueueConsumer: checkQueueConsumer,
  StreamConsumer: checkStreamConsumer,
  DeadLetterConsumer: checkDeadLetterConsumer,
  CronConsumer: checkCronConsumer,
  RpcHandler: checkRpcHandler,
  DeadLetter: checkDeadLetter,
  Inbox: checkInbox,
  DelayedPublish: checkDelayedPublish,
};

function withRoute(decorator: Declaration['decorator'], contract: Contract, options: unknown): object {
  if (decorator === 'StreamConsumer') return routedStreamOptions(contract, options);
  if (decorator !== 'DelayedPublish')
    return routedOptions(contract, decorator === 'RpcHandler' ? 'rpc' : 'event', options);
  checkUse(contract, 'event', options as object);
  return { ...(options as object), routingKey: contract.routingKey };
}

/** These add to a handler, and have no connection or short form of their own. */
const isModifier = (decorator: Declaration['decorator']): boolean =>
  decorator === 'DeadLetter' || decorator === 'Inbox';

const describeConnection = (name?: string): string => (name === undefined ? 'with no name' : `named ${quote(name)}`);

/** Finds an application's decorated methods and resolves their options, once for all its connections. */
export class Discovery {
  private readonly connections = new Map<string | undefined, Runtime>();
  private readonly databases: AttachedDatabase[] = [];
  private readonly options = new Map<Declaration, Promise<unknown>>();
  /**
   * The connections of lazily loaded modules, for which Nest runs no lifecycle hooks. The value is set once start-up
   * has begun.
   */
  private readonly lazy = new Map<string | undefined, Promise<void> | undefined>();
  private found?: FoundMethod[];
  private resolved?: Promise<ResolvedMethod[]>;

  constructor(
    private readonly modules: ModulesContainer,
    private readonly moduleRef: ModuleRef,
  ) {}

  register(connection: Runtime): void {
    if (this.connections.has(connection.name)) {
      refuse(
        `RabbitModule.forRoot is imported twice for the connection ${describeConnection(connection.name)}. It is global, so call forRoot or forRootAsync once. A feature module declares its exchanges and queues with RabbitModule.forFeature, and a second connection needs a name.`,
      );
    }
    this.connections.set(connection.name, connection);
    if (!isImportedByRoot(this.modules, tokenOf('Runtime', connection.name))) this.lazy.set(connection.name, undefined);
    if (connection.database) this.databases.push(connection.database);
    connection.services.outbound.databases = this.databases;
  }

  runtimes(): Runtime[] {
    return [...this.connections.values()];
  }

  lazyRuntimes(): Runtime[] {
    return this.runtimes().filter(({ name }) => this.lazy.has(name));
  }

  /** Starts a lazily loaded connection. Nest's lifecycle hooks start the others. */
  async startIfLazy(runtime: Runtime): Promise<void> {
    if (!this.lazy.has(runtime.name)) return;
    const started = this.lazy.get(runtime.name) ?? runtime.start().then(() => runtime.bootstrap());
    this.lazy.set(runtime.name, started);
    await started;
  }

  /** The servers of every transport that is attached so far. */
  servers(): unknown[] {
    return serversOf(this.modules);
  }

  /** Call it only when every provider has been built. */
  methods(): FoundMethod[] {
    return (this.found ??= scanMethods(this.modules));
  }

  resolve(): Promise<ResolvedMethod[]> {
    return (this.resolved ??= (async () => {
      checkWrappers(this.modules);
      checkPlacement(this.methods());
      return Promise.all(this.methods().map((method) => this.resolveMethod(method)));
    })());
  }

  async declaredFor({ name: connection, patterns }: RabbitModuleOptions): Promise<Declared> {
    const declared: Declared = { delayedPublishes: [], handlers: [] };
    for (const method of await this.resolve()) {
      const { name } = method;
      const own = method.resolved.filter(({ options }) => options.connection === connection);
      for (const { decorator, options, contract } of own)
        if (decorator === 'DelayedPublish') declared.delayedPublishes.push({ name, options, contract });
      if (own.some(({ decorator }) => decorator !== 'DelayedPublish') || (patterns && method.patterns.length > 0))
        declared.handlers.push(name);
    }
    return declared;
  }

  /** Returns a function that publishes a method's result and then returns it. `job` is given for an `@Inbox` method. */
  async delayedPublisher(
    declaration: Declaration,
    name: string,
    job?: ContextJob,
  ): Promise<(result: unknown) => Promise<unknown>> {
    const options = await this.optionsOf<DelayedPublishOptions>(declaration, name);
    const { services } = this.connections.get(options.connection)!;
    return (result) => publishResult(services, { name, options, contract: declaration.contract }, result, job);
  }

  private async resolveMethod(found: FoundMethod): Promise<ResolvedMethod> {
    const modifier = async <Options>(
      wanted: Declaration['decorator'],
      declarations: Declaration[],
      name: string,
    ): Promise<Options | undefined> => {
      const declaration = declarations.find(({ decorator }) => decorator === wanted);
      return declaration && this.optionsOf<Options>(declaration, name);
    };
    const resolved: Resolved[] = [];
    for (const declaration of found.declarations) {
      if (isModifier(declaration.decorator)) continue;
      resolved.push({
        decorator: declaration.decorator,
        contract: declaration.contract,
        options: await this.optionsOf(declaration, found.name),
      } as Resolved);
    }
    if (found.declarations.some(({ decorator }) => decorator === 'Inbox')) this.checkOneDatabase(found.name, resolved);
    return {
      ...found,
      resolved,
      deadLetter: await modifier('DeadLetter', found.declarations, found.name),
      inbox: await modifier('Inbox', found.declarations, found.name),
      classDeadLetter: await modifier('DeadLetter', declarationsOf(found.type), found.type.name),
    };
  }

  /** `@DelayedPublish` commits with `@Inbox` only through the handler's own database. */
  private checkOneDatabase(name: string, resolved: Resolved[]): void {
    const databaseOf = ({ options }: Resolved): unknown => this.connections.get(options.connection)?.options.database;
    const handlers = resolved.filter(({ decorator }) => decorator !== 'DelayedPublish');
    for (const each of resolved) {
      if (each.decorator !== 'DelayedPublish' || each.options.outbox !== undefined) continue;
      if (handlers.some((handler) => databaseOf(handler) !== databaseOf(each)))
        refuse(
          `${name}: @DelayedPublish cannot commit with @Inbox, because its connection does not have the handler's database. Give both connections the same adapter, or set outbox: false to publish at once.`,
        );
    }
  }

  private optionsOf<Options>(declaration: Declaration, name: string): Promise<Options> {
    let options = this.options.get(declaration);
    if (!options)
      this.options.set(declaration, (options = this.check(declaration, `${name} (@${declaration.decorator})`)));
    return options as Promise<Options>;
  }

  private async check({ decorator, options: given, contract }: Declaration, origin: string): Promise<unknown> {
    const value = await resolveOptions(given, this.moduleRef, origin);
    const isShortForm = typeof value === 'string' && !isModifier(decorator) && decorator !== 'DelayedPublish';
    let options = isShortForm ? { [decorator === 'StreamConsumer' ? 'stream' : 'queue']: value } : value;
    within(origin, () => {
      if (contract) options = withRoute(decorator, contract, options);
      CHECKS[decorator](options, '');
      const { connection } = options as ConnectionChoice;
      if (isModifier(decorator) || this.connections.has(connection)) return;
      const known = [...this.connections.keys()].map(describeConnection).join(', and one ');
      refuse(
        `There is no connection ${describeConnection(connection)}; there is one ${known}. Set connection, or add a RabbitModule.forRoot.`,
      );
    });
    return decorator === 'CronConsumer' ? resolveCron(options as CronConsumerOptions, origin) : options;
  }
}
