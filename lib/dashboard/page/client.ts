// Calls to the server.
import type { Json, Line, Progress, Results } from '../api.js';

export type Params = Record<string, string | undefined>;
export type Result<Name extends keyof Results> = Json<Results[Name]>;

interface CallOptions {
  body?: unknown;
  signal?: AbortSignal;
  onProgress?(progress: Progress): void;
}

export const queryString = (params: Params): string =>
  new URLSearchParams(Object.entries(params).flatMap(([name, value]) => (value ? [[name, value]] : []))).toString();

/** The server gave no verdict, so an action may or may not have happened. */
export class Unanswered extends Error {}

async function* linesOf(response: Response): AsyncGenerator<string> {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = '';
  for (let chunk = await reader?.read(); chunk?.value !== undefined; chunk = await reader?.read()) {
    const lines = (rest + chunk.value).split('\n');
    rest = lines.pop() ?? '';
    yield* lines;
  }
}

/** An answer that is not the dashboard's own comes from a guard, a proxy or a page for signing in. */
function foreignAnswer({ status, type }: Response): Error {
  if (type === 'opaqueredirect' || status === 401 || status === 403)
    return new Error('The application refused the request. If your session has ended, reload the page to sign in.');
  return new (status < 500 ? Error : Unanswered)(`The application answered with status ${status}.`);
}

export async function call<Name extends keyof Results>(
  api: Name,
  params: Params,
  { body, signal, onProgress }: CallOptions = {},
): Promise<Result<Name>> {
  let failure: Error = new Unanswered('The application does not answer.');
  try {
    const response = await fetch(`${location.origin}${location.pathname}?${queryString({ api, ...params })}`, {
      ...(body !== undefined && { method: 'POST', body: JSON.stringify(body) }),
      headers: { 'x-warren-dashboard': '1' },
      redirect: 'manual',
      signal,
    });
    if (!response.headers.get('content-type')?.includes('ndjson')) failure = foreignAnswer(response);
    else {
      for await (const text of linesOf(response)) {
        const line = JSON.parse(text) as Line<Result<Name>>;
        if ('result' in line) return line.result;
        if ('progress' in line) onProgress?.(line.progress);
        else failure = new Error(line.error);
      }
    }
  } catch {
    // The browser's own words for a network error tell a person nothing more.
  }
  throw failure;
}

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));
