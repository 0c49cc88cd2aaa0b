import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, relative, resolve } from 'node:path';
import { expect, test } from '@jest/globals';
import { MESSAGE_CHECKS, PUBLISH_CHECKS } from '../../lib/message/compose.js';
import { DEFAULT_LIMITS } from '../../lib/util/limits.js';
import { Header } from '../../lib/message/stored-format.js';
import { DEAD_LETTER_CHECKS } from '../../lib/consuming/outcome/options.js';
import { checkQueueConsumer } from '../../lib/runtime/handler-options.js';
import { checkModuleOptions } from '../../lib/runtime/module-options.js';
import { anExchange, aQueue } from '../../lib/topology/plan/options.js';

const ts: typeof import('typescript') = createRequire(import.meta.url)('typescript');

const pages = [
  'README.md',
  'CHANGELOG.md',
  'sample/README.md',
  'sample/hotel/README.md',
  'sample/webhooks/README.md',
  ...readdirSync('docs', { recursive: true }).map((name) => `docs/${name}`),
]
  .filter((path) => path.endsWith('.md'))
  .map((path) => ({ path, text: readFileSync(path, 'utf8') }));

/**
 * An example whose first line is a comment with a file's name can be imported by the other examples of its page. If the
 * page shows that file more than once, they import the last version.
 */
function examplesOf({ path, text }: { path: string; text: string }) {
  const blocks = Array.from(text.matchAll(/^```ts\n(.*?)^```$/gms), ([, code]) => ({
    code,
    name: /^\/\/ src\/([\w.-]+\.ts)\n/.exec(code)?.[1],
  }));
  return blocks.map(({ code, name }, index) => {
    const isImportable = name && !blocks.slice(index + 1).some((later) => later.name === name);
    return [resolve(`${path}.examples`, isImportable ? name : `example-${index + 1}.ts`), code] as const;
  });
}

const examples = new Map(pages.flatMap(examplesOf));

const entryPoints = {
  'nestjs-warren': [resolve('lib/index.ts')],
  'nestjs-warren/contracts': [resolve('lib/contracts/index.ts')],
  'nestjs-warren/dashboard': [resolve('lib/dashboard/index.ts')],
  'nestjs-warren/postgres': [resolve('lib/postgres/index.ts')],
  'nestjs-warren/testing': [resolve('lib/testing/index.ts')],
};

/** A new Nest project has these, under vitest as under jest. */
examples.set(
  resolve('docs/test-globals.d.ts'),
  ['test', 'expect', 'beforeEach', 'afterEach']
    .map((name) => `declare const ${name}: typeof import('@jest/globals').${name};`)
    .join('\n'),
);

/** The tutorial's module keeps these two files of a new Nest project. */
examples.set(resolve('docs/tutorial.md.examples/app.controller.ts'), 'export class AppController {}');
examples.set(resolve('docs/tutorial.md.examples/app.service.ts'), 'export class AppService {}');

function compileExamples() {
  const { config } = ts.readConfigFile('tsconfig.json', ts.sys.readFile);
  const { options } = ts.parseJsonConfigFileContent(config, ts.sys, '.');
  Object.assign(options, { noEmit: true, declaration: false, rootDir: undefined, paths: entryPoints });
  const host = ts.createCompilerHost(options);
  host.readFile = (path) => examples.get(path) ?? ts.sys.readFile(path);
  host.fileExists = (path) => examples.has(path) || ts.sys.fileExists(path);
  host.directoryExists = (path) => path.endsWith('.md.examples') || ts.sys.directoryExists(path);
  return { host, program: ts.createProgram([...examples.keys()], options, host) };
}

const { host, program } = compileExamples();

test('every example compiles', () => {
  expect(examples.size).toBeGreaterThan(10);
  const files = [...examples.keys()].map((path) => program.getSourceFile(path)!);
  const problems = files.flatMap((file) => [
    ...program.getSyntacticDiagnostics(file),
    ...program.getSemanticDiagnostics(file),
  ]);
  expect(ts.formatDiagnostics(problems, host)).toBe('');
}, 120_000);

test('every public name has a doc comment', () => {
  const checker = program.getTypeChecker();
  const exported = Object.values(entryPoints).flatMap(([path]) =>
    checker.getExportsOfModule(checker.getSymbolAtLocation(program.getSourceFile(path)!)!),
  );
  expect(exported.length).toBeGreaterThan(50);
  expect(
    exported
      .filter((name) => checker.getAliasedSymbol(name).getDocumentationComment(checker).length === 0)
      .map(({ name }) => name),
  ).toEqual([]);

  const members = exported.flatMap((name) =>
    checker.getDeclaredTypeOfSymbol(checker.getAliasedSymbol(name)).getProperties(),
  );
  const isPublic = ({ name, declarations: [declaration] = [] }: import('typescript').Symbol) =>
    declaration?.getSourceFile().fileName.startsWith(resolve('lib')) &&
    !name.startsWith('#') &&
    !(ts.getCombinedModifierFlags(declaration) & ts.ModifierFlags.NonPublicAccessibilityModifier) &&
    !/@internal|override (readonly )?name/.test(declaration.getFullText());
  expect(members.filter(isPublic).length).toBeGreaterThan(200);
  expect(
    members
      .filter((each) => isPublic(each) && each.getDocumentationComment(checker).length === 0)
      .map(({ name }) => name),
  ).toEqual([]);
});

const links = pages.flatMap(({ path, text }) =>
  Array.from(text.matchAll(/\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)/g), ([link, file, anchor]) => ({
    page: path,
    target: file ? relative('.', resolve(dirname(path), file)) : path,
    anchor,
    name: `${path}: ${link}`,
  })),
);

test('every link leads to a page and a heading', () => {
  const anchorsOf = (path: string) =>
    Array.from(readFileSync(path, 'utf8').matchAll(/^#+ (.*)$/gm), ([, title]) =>
      title
        .toLowerCase()
        .replace(/[^\w -]/g, '')
        .replaceAll(' ', '-'),
    );
  const broken = links.filter(
    ({ target, anchor }) => !existsSync(target) || (anchor && !anchorsOf(target).includes(anchor)),
  );
  expect(broken.map(({ name }) => name)).toEqual([]);
});

test('a page that is packed links only to what is packed', () => {
  const { files } = JSON.parse(readFileSync('package.json', 'utf8'));
  // npm adds these three whatever "files" says.
  const packed = [...files, 'README.md', 'LICENSE', 'package.json'];
  const isPacked = (path: string) => packed.some((entry) => path === entry || path.startsWith(`${entry}/`));
  const inPackage = links.filter(({ page }) => isPacked(page));

  expect(inPackage.length).toBeGreaterThan(100);
  expect(inPackage.filter(({ target }) => !isPacked(target)).map(({ name }) => name)).toEqual([]);
});

test('the errors and log lines that Troubleshooting quotes are in the source', () => {
  const source = readdirSync('lib', { recursive: true, encoding: 'utf8' })
    .filter((name) => name.endsWith('.ts'))
    .map((name) => readFileSync(`lib/${name}`, 'utf8'))
    .join('\n');
  const quotes = readFileSync('docs/troubleshooting.md', 'utf8').matchAll(/^```text\n(.*?)^```$/gms);
  // The page writes "…" for the parts that vary.
  const fragments = [...quotes].flatMap(([, lines]) => lines.split(/[…\n]/).map((fragment) => fragment.trim()));

  expect(fragments.filter(Boolean).length).toBeGreaterThan(40);
  expect(fragments.filter((fragment) => !source.includes(fragment))).toEqual([]);
});

/** A check lists its options when it meets an unknown one. */
function optionsOf(check): string[] {
  try {
    check({ unknown: true }, '');
  } catch (error) {
    return /The options are (.*)\.$/.exec((error as Error).message)![1].split(', ');
  }
  throw new Error('The check took an unknown option');
}

test.each([
  ['docs/production.md', optionsOf(checkModuleOptions)],
  ['docs/promises.md', Object.keys(DEFAULT_LIMITS)],
  ['docs/consuming.md', optionsOf(checkQueueConsumer)],
  ['docs/topology.md', [...optionsOf(aQueue), ...optionsOf(anExchange)]],
  ['docs/publishing.md', Object.keys(PUBLISH_CHECKS)],
  [
    'docs/rpc.md',
    [...Object.keys(MESSAGE_CHECKS), ...Object.values(Header).filter((name) => String(name).startsWith('warren-rpc'))],
  ],
  ['docs/retries-and-dead-letters.md', Object.keys(DEAD_LETTER_CHECKS)],
])('%s lists every option', (path, names) => {
  const text = readFileSync(path, 'utf8');
  expect(names.filter((name) => !text.includes(`\`${name}\``))).toEqual([]);
});
