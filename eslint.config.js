import js from '@eslint/js';
import { defineConfig, globalIgnores } from 'eslint/config';
import globals from 'globals';
import tseslint from 'typescript-eslint';

// Lowest first. A folder of lib/ imports only from the layers before its own.
const layers = [
  ['util'],
  ['message'],
  ['telemetry', 'contracts'],
  ['broker'],
  ['connection', 'topology'],
  ['publishing'],
  ['receiving'],
  ['forwarding'],
  ['delay'],
  ['consuming'],
  ['rpc', 'schedules'],
  ['admin'],
  ['runtime'],
];

const allowedImports = {
  ...Object.fromEntries(layers.flatMap((layer, index) => layer.map((name) => [name, layers.slice(0, index).flat()]))),
  nest: layers.flat(),
  testing: [...layers.flat(), 'nest'],
  postgres: [...layers.flat(), 'nest'],
  dashboard: [...layers.flat(), 'nest'],
  cli: [...layers.flat(), 'testing', 'nest', 'postgres', 'dashboard'],
};

const nestInternals = {
  regex: '^@nestjs/.*/internal([/.]|$)',
  message: "Nest's internals differ between its versions.",
};
const nestFiles = {
  regex: '^@nestjs/[^/]+/',
  message: "Only internals.ts and handler-internals.ts in lib/nest reach past Nest's main entry points.",
};
const nest = { regex: '^@nestjs/', message: 'The layers below lib/nest know nothing of Nest.' };
const amqplib = {
  regex: '^amqplib(/|$)',
  message: 'Only lib/broker/amqp imports amqplib. Use the port in lib/broker.',
};

// Tracing tools put providers behind a Proxy, so `this` is the Proxy in one call and the object itself in the next.
const brokenByProxies = [
  {
    selector: 'PrivateIdentifier',
    message: 'A #private member cannot be read through a Proxy. Use `private`, and lib/util/hidden-fields.ts.',
  },
  {
    selector: 'CallExpression[callee.property.name=/^(get|set|has)$/] > ThisExpression.arguments:first-child',
    message: 'Behind a Proxy, `this` has two identities, so it cannot be a key. Keep the state in a field.',
  },
];

function otherFoldersThan(folder, allowed) {
  const others = Object.keys(allowedImports).filter((name) => name !== folder && !allowed.includes(name));
  return {
    regex: `^(\\.\\./)+(${[...others.map((name) => `${name}/`), 'index\\.js$'].join('|')})|^nestjs-warren(/|$)`,
    message: `Imports point one way: lib/${folder} may import ${allowed.join(', ') || 'no other folder'}.`,
  };
}

function restrictImports(...patterns) {
  return { 'no-restricted-imports': ['error', { patterns: [nestInternals, ...patterns] }] };
}

export default defineConfig(
  globalIgnores(['**/dist', '**/coverage', '**/.cache', '.prisma']),
  js.configs.recommended,
  tseslint.configs.recommended,
  {
    languageOptions: { globals: globals.node },
    linterOptions: { reportUnusedDisableDirectives: 'error' },
    rules: {
      ...restrictImports(),
      eqeqeq: ['error', 'always', { null: 'ignore' }],
    },
  },
  {
    files: ['lib/**/*.{ts,tsx}'],
    extends: [tseslint.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true, tsconfigRootDir: import.meta.dirname } },
    rules: {
      ...restrictImports(amqplib),
      // Options declare callbacks as methods, so that a user's function may narrow its parameters. None uses `this`.
      '@typescript-eslint/unbound-method': 'off',
      'no-restricted-syntax': ['error', ...brokenByProxies],
    },
  },
  Object.entries(allowedImports).map(([folder, allowed]) => ({
    files: [`lib/${folder}/**/*.ts`],
    rules: restrictImports(
      otherFoldersThan(folder, allowed),
      layers.flat().includes(folder) ? nest : nestFiles,
      ...(folder === 'broker' ? [] : [amqplib]),
    ),
  })),
  {
    files: ['lib/nest/internals.ts', 'lib/nest/handler-internals.ts'],
    rules: restrictImports(otherFoldersThan('nest', allowedImports.nest), amqplib),
  },
  {
    files: ['lib/dashboard/page/**'],
    languageOptions: { globals: globals.browser },
    rules: {
      'no-restricted-imports': [
        'error',
        {
          patterns: [
            { regex: '^(node:|(\\.\\./){2})', allowTypeImports: true, message: 'The page runs in a browser.' },
          ],
        },
      ],
      'no-restricted-syntax': [
        'error',
        {
          selector: 'JSXAttribute[name.name=/^(dangerouslySetInnerHTML|innerHTML|style)$/]',
          message: "A message's text stays text, and the content security policy allows no inline style.",
        },
      ],
    },
  },
  {
    files: ['test/**'],
    rules: { '@typescript-eslint/no-explicit-any': 'off' },
  },
  {
    rules: {
      '@typescript-eslint/no-unused-vars': ['error', { argsIgnorePattern: '^_', ignoreRestSiblings: true }],
    },
  },
);
