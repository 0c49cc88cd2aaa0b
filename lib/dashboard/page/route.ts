// The view and all that it shows stand in the address's fragment, so that any view can be shared.
import { useEffect, useState } from 'preact/hooks';
import { queryString, type Params } from './client.js';

export type View = 'overview' | 'topology' | 'dead-letters' | 'letter';

const VIEWS: View[] = ['overview', 'topology', 'dead-letters', 'letter'];

export interface Route {
  view: View;
  params: Params;
}

function currentRoute(): Route {
  const [, name, query] = /^#\/([\w-]*)\??(.*)/.exec(location.hash) ?? [];
  return {
    view: VIEWS.find((view) => view === name) ?? 'overview',
    params: Object.fromEntries(new URLSearchParams(query)),
  };
}

/** It stays on the same connection, unless `params` name another. */
export function linkTo(view: View, params: Params = {}): string {
  const query = queryString({ connection: currentRoute().params.connection, ...params });
  return `#/${view}${query && `?${query}`}`;
}

export function useRoute(): Route {
  const [route, setRoute] = useState(currentRoute);
  useEffect(() => {
    const update = (): void => setRoute(currentRoute());
    addEventListener('hashchange', update);
    update();
    return () => removeEventListener('hashchange', update);
  }, []);
  return route;
}
