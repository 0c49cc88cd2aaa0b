import { spawnSync } from 'node:child_process';
import { readFileSync, statSync } from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, join, parse, resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import type { DynamicModule, INestMicroservice, Type } from '@nestjs/common';
import { ModulesContainer, NestFactory } from '@nestjs/core';
import { isRecord } from '../util/checks.js';
import { messageOf, quote } from '../util/errors.js';
import { tokenOf } from '../runtime/tokens.js';
import type { Runtime } from '../runtime/runtime.js';
import { Discovery } from '../nest/discovery/discovery.js';
import type { RabbitServer } from '../nest/module/server.js';
import { buildPlanners } from './build-providers.js';
import { misuse, type Flags, type Invocation } from './command.js';
import { Exit } from './exit-codes.js';

const MANIFEST = 'nestjs-warren/package.json';

export const MODULE_FLAGS = {
  export: { value: 'name', help: 'the exported module; AppModule or the only one by default' },
  connection: { value: 'name', help: 'a named connection' },
  without: { value: 'provider', multiple: true, help: 'one that the options inject and the topology does not need' },
} satisfies Flags;

/** A monorepo is bundled by default, and a bundle exports nothing: loading it would start the application. */
function howToCompile(given: string): string {
  const [, app] = /(?:^|[\\/])apps[\\/]([\w.-]+)[\\/]/.exec(given) ?? [];
  return app
    ? `In a monorepo, run "npx nest build ${app} --tsc", and give the root module's .js file under dist/apps/${app}.`
    : 'Give the compiled module, such as dist/app.module.js. If the build is a bundle, run "npx nest build --tsc" first.';
}

function findModuleFile(given: string): string {
  const path = resolve(given);
  if (/\.[cm]?ts$/.test(path)) misuse(`A source file cannot be loaded.\n${howToCompile(given)}`);
  const file =
    [path, `${path}.js`].find((each) => statSync(each, { throwIfNoEntry: false })?.isFile()) ??
    misuse(`There is no file ${quote(path)}.\n${howToCompile(given)}`);
  if (parse(file).name === 'main' && readFileSync(file, 'utf8').includes('NestFactory'))
    misuse(`Loading ${quote(file)} would start the application.\n${howToCompile(given)}`);
  return file;
}

/**
 * The command from the application's own copy of this package, if that is a different copy. Only that one matches the
 * application's Nest.
 */
function otherCommandFor(file: string): string | undefined {
  const require = createRequire(file);
  let manifest: string;
  try {
    manifest = require.resolve(MANIFEST);
  } catch {
    return misuse(`nestjs-warren is not installed for ${quote(file)}.`);
  }
  if (manifest === createRequire(import.meta.url).resolve(MANIFEST)) return undefined;
  return join(dirname(manifest), (require(manifest) as { bin: { warren: string } }).bin.warren);
}

const isNestModule = (value: unknown): value is Type | DynamicModule =>
  typeof value === 'function' ? Reflect.hasMetadata('imports', value) : isRecord(value) && 'module' in value;

async function importRootModule(file: string, name?: string): Promise<Type | DynamicModule> {
  const namespace = (await import(pathToFileURL(file).href)) as Record<string, unknown>;
  // The default export of a CommonJS file is all that it exports.
  const exported = { ...namespace, ...(isRecord(namespace.default) && namespace.default) };
  const modules = new Map(
    Object.entries(exported).flatMap(([key, value]) => (isNestModule(value) ? [[key, value]] : [])),
  );
  const distinct = [...new Set(modules.values())];
  const root = name === undefined && distinct.length === 1 ? distinct[0] : modules.get(name ?? 'AppModule');
  if (root) return root;
  throw new Error(
    modules.size === 0
      ? 'It exports no Nest module with imports.'
      : `Choose one of its modules with --export: ${[...modules.keys()].join(', ')}.`,
  );
}

type Loading = Invocation<typeof MODULE_FLAGS>;

/** In a preview Nest builds no provider, so no database is needed. No lifecycle hook runs either. */
async function build(file: string, { flags, terminal }: Loading): Promise<INestMicroservice> {
  try {
    const options = { logger: false as const, abortOnError: false, preview: true };
    const app = await NestFactory.createMicroservice(await importRootModule(file, flags.export), options);
    await buildPlanners(app.get(ModulesContainer), flags.without ?? [], terminal);
    return app;
  } catch (error) {
    return misuse(`Cannot load ${quote(file)}. ${messageOf(error)}`);
  }
}

function runtimesOf(app: INestMicroservice): Runtime[] {
  try {
    return app.get(Discovery).runtimes();
  } catch {
    return [];
  }
}

/** Runs `work` on one connection of the module that is the command's subject, with its plan made. */
export async function withApplication(
  invocation: Loading,
  work: (application: Runtime) => Promise<number | void> | void,
): Promise<number | void> {
  const {
    subject,
    flags: { connection },
    terminal,
    argv,
  } = invocation;
  const file = findModuleFile(subject);
  const other = otherCommandFor(file);
  if (other) return spawnSync(process.execPath, [other, ...argv], { stdio: 'inherit' }).status ?? Exit.failed;

  const app = await build(file, invocation);
  const runtimes = runtimesOf(app);
  if (runtimes.length === 0) misuse(`The module in ${quote(file)} does not import RabbitModule.forRoot.`);

  const isOnlyChoice = connection === undefined && runtimes.length === 1;
  const names = runtimes.map(({ name }) => (name === undefined ? 'the unnamed one' : quote(name))).join(', ');
  const runtime =
    runtimes.find(({ name }) => isOnlyChoice || name === connection) ??
    misuse(`Choose one of the module's connections with --connection: ${names}.`);
  app.get<RabbitServer>(tokenOf('Server', runtime.name)).attach();
  await runtime.plan();
  if (runtimes.length > 1 && connection === undefined)
    terminal.note('This is the unnamed connection. The module has others: see --connection.');
  return work(runtime);
}
