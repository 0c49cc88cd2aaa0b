import { useEffect, useState } from 'preact/hooks';
import type { Filters } from '../../api.js';
import { Icon } from '../icon.js';

const FIELDS = [
  ['error', 'Error', 'timed out'],
  ['body', 'Body', 'any text in it'],
  ['header', 'Header', 'name=value'],
  ['key', 'Routing or partition key', 'order.created'],
] as const;

const TIMES = [
  ['from', 'Failed after'],
  ['to', 'Failed before'],
] as const;

/** A field for a time holds local time, and the address holds UTC. */
function localTime(time = ''): string {
  const date = new Date(time);
  return Number.isNaN(date.getTime())
    ? ''
    : new Date(date.getTime() - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

export function SearchForm({ filters, onSearch }: { filters: Filters; onSearch(filters: Filters): void }) {
  const [draft, setDraft] = useState(filters);
  const inUse = [...FIELDS, ...TIMES].filter(([name]) => filters[name]).length;
  const [isOpen, setOpen] = useState(inUse > 0);
  useEffect(() => setDraft(filters), [JSON.stringify(filters)]);
  const set = (name: keyof Filters, value: string): void => setDraft((last) => ({ ...last, [name]: value }));
  return (
    <form
      class="search-form"
      role="search"
      onSubmit={(event) => {
        event.preventDefault();
        onSearch(draft);
      }}
    >
      <div class="buttons">
        <label class="search grow">
          <Icon name="search" />
          <input
            type="search"
            aria-label="Search"
            placeholder="Search errors, bodies, headers, keys and ids"
            value={draft.text ?? ''}
            onInput={({ currentTarget }) => set('text', currentTarget.value)}
          />
        </label>
        <button type="button" aria-expanded={isOpen} onClick={() => setOpen(!isOpen)}>
          <Icon name="filter" />
          Filters
          {inUse > 0 && <span class="badge accent">{inUse}</span>}
        </button>
        <button type="submit">Search</button>
      </div>
      {isOpen && (
        <div class="fields">
          {FIELDS.map(([name, label, example]) => (
            <label>
              {label}
              <input
                placeholder={example}
                value={draft[name] ?? ''}
                onInput={({ currentTarget }) => set(name, currentTarget.value)}
              />
            </label>
          ))}
          {TIMES.map(([name, label]) => (
            <label>
              {label}
              <input
                type="datetime-local"
                value={localTime(draft[name])}
                onChange={({ currentTarget: { value } }) => set(name, value && new Date(value).toISOString())}
              />
            </label>
          ))}
        </div>
      )}
    </form>
  );
}
