// Reads what the page sends, and refuses anything else.
import type { LetterQuery } from '../admin/dead-letters/letter-index.js';
import { anInteger, isRecord, listOf, oneOf, options, satisfies, when } from '../util/checks.js';
import type { Action, Filters, LastChange, Matches } from './api.js';
import { HttpError } from './http.js';

const FILTERS = ['group', 'text', 'error', 'body', 'header', 'key', 'from', 'to'] as const;

const aText = satisfies('text', (value) => typeof value === 'string');

const checkAction = options<Action>(
  {
    verb: oneOf('replay', 'discard'),
    selection: when(
      (selection) => isRecord(selection) && 'ids' in selection,
      options({ ids: listOf(aText) }, 'ids'),
      options(
        {
          filters: options(Object.fromEntries(FILTERS.map((name) => [name, aText]))),
          matches: options<Matches>({ total: anInteger(0), digest: aText }, 'total', 'digest'),
        },
        'filters',
        'matches',
      ),
    ),
    body: aText,
  },
  'verb',
  'selection',
);

export function actionOf(body: unknown): Action {
  checkAction(body, '');
  const action = body as Action;
  const isOne = 'ids' in action.selection && action.selection.ids.length === 1;
  if (action.body !== undefined && !(isOne && action.verb === 'replay'))
    throw new HttpError(400, 'A new body needs a replay of one letter.');
  return action;
}

export function wholeNumberIn(params: URLSearchParams, name: string): number | undefined {
  const text = params.get(name);
  if (text !== null && !/^\d{1,15}$/.test(text)) throw new HttpError(400, `${name} must be a whole number.`);
  return text === null ? undefined : Number(text);
}

export function lastChangeIn(params: URLSearchParams): LastChange | undefined {
  const ago = wholeNumberIn(params, 'ago');
  return ago === undefined ? undefined : { ago, marks: params.get('marks')?.split(',') };
}

export const filtersIn = (params: URLSearchParams): Filters =>
  Object.fromEntries(FILTERS.flatMap((name) => (params.get(name) ? [[name, params.get(name)]] : [])));

export function queryOf({ from, to, ...texts }: Filters): LetterQuery {
  const timeOf = (text: string | undefined): Date | undefined => {
    if (text && Number.isNaN(Date.parse(text))) throw new HttpError(400, 'A time must be in ISO 8601.');
    return text ? new Date(text) : undefined;
  };
  return { ...texts, from: timeOf(from), to: timeOf(to) };
}
