import { promisify } from 'node:util';
import { gzip } from 'node:zlib';

/** Every address is a query on the page's own, so it works under any prefix, with or without a final slash. */
export const PAGE = `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Warren</title>
<link rel="icon" href="?asset=icon" type="image/svg+xml">
<link rel="stylesheet" href="?asset=styles">
<script defer src="?asset=script"></script>
<body><noscript>The dashboard needs JavaScript.</noscript></body>
</html>
`;

const ICON = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24"><rect width="24" height="24" rx="6" fill="#4f46e5"/>
<path d="M6 18v-6a6 6 0 0 1 12 0v6M10 18v-5a2 2 0 0 1 4 0v5" fill="none" stroke="#fff" stroke-width="2" stroke-linecap="round"/></svg>`;

export interface Asset {
  type: string;
  text: string;
  gzipped: Buffer;
}

export async function loadAssets(): Promise<Map<string, Asset>> {
  // Loaded when someone first opens the page, and kept in the same file by a bundler.
  const { script, styles } = await import(/* webpackMode: "eager" */ './page-bundle.js');
  const asset = async (type: string, text: string): Promise<Asset> => ({
    type: `${type}; charset=utf-8`,
    text,
    gzipped: await promisify(gzip)(text),
  });
  return new Map([
    ['script', await asset('text/javascript', script)],
    ['styles', await asset('text/css', styles)],
    ['icon', await asset('image/svg+xml', ICON)],
  ]);
}
