// Bundles the dashboard's page. Run by itself, it prints the result as JSON.
import { readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { buildSync } from 'esbuild';

const root = fileURLToPath(new URL('..', import.meta.url));

/** Their licences ask that each copy carries the text. */
const licenceOf = (name) => `/*! ${name}\n${readFileSync(`${root}node_modules/${name}/LICENSE`, 'utf8')}*/`;

export function bundlePage() {
  const { outputFiles } = buildSync({
    absWorkingDir: root,
    entryPoints: { script: 'lib/dashboard/page/main.tsx', styles: 'lib/dashboard/page/styles/index.css' },
    outdir: 'page',
    write: false,
    bundle: true,
    minify: true,
    target: ['chrome123', 'firefox120', 'safari17.5'],
    loader: { '.woff2': 'dataurl' },
    banner: { js: licenceOf('preact'), css: licenceOf('@fontsource-variable/inter') },
  });
  const textOf = (name) => outputFiles.find(({ path }) => path.endsWith(name)).text;
  return { script: textOf('script.js'), styles: textOf('styles.css') };
}

if (process.argv[1] === fileURLToPath(import.meta.url)) console.log(JSON.stringify(bundlePage()));
