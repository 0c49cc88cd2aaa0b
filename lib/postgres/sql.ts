/** Text and bytes are the only types that every library binds alike. A number goes through `bigint`. */
export type SqlValue = string | Buffer | null;

/**
 * A result row. The application's parsers and plugins may have changed it, so select `packed` fields and read them with
 * `fieldsOf`.
 */
export type Row = Record<string, unknown>;

/** Text that is safe inside a statement: a quoted name, or a constant of the library's. */
export class Verbatim {
  constructor(readonly text: string) {}
}

/** A statement, with one value between each two parts. */
export class Statement {
  constructor(
    readonly parts: readonly string[],
    readonly values: SqlValue[],
  ) {}

  /** With `$1`, `$2` and so on. */
  get text(): string {
    return this.parts.reduce((text, part, index) => `${text}$${index}${part}`);
  }
}

/** An inserted `Statement` becomes part of this one, with its values. */
export function sql(strings: TemplateStringsArray, ...inserted: (SqlValue | Verbatim | Statement)[]): Statement {
  const [first = '', ...following] = strings;
  const parts = [first];
  const values: SqlValue[] = [];
  for (const [index, item] of inserted.entries()) {
    const text = following[index] ?? '';
    if (item instanceof Verbatim) parts[parts.length - 1] += item.text + text;
    else if (item instanceof Statement) {
      values.push(...item.values);
      const [head = '', ...tail] = item.parts;
      parts[parts.length - 1] += head;
      parts.push(...tail);
      parts[parts.length - 1] += text;
    } else {
      values.push(item);
      parts.push(text);
    }
  }
  return new Statement(parts, values);
}

/** Some libraries bind a string as `text`, which PostgreSQL does not convert unless it is told to. */
export const bigint = (value: number | string): Statement => sql`${String(value)}::text::bigint`;

/**
 * Joins fields into one text column, so that the application's result parsers and plugins leave them alone: the text
 * starts with a word, and so looks like no JSON, number or date. Tabs separate the fields. Null becomes empty, and a
 * boolean `t` or `f`.
 */
export const packed = (...fields: Statement[]): Statement =>
  sql`concat(${fields.reduce((list, field) => sql`${list}, chr(9), ${field}`, sql`'row'`)}) as fields`;

/** The column is not read by its name, which a plugin may have changed. */
export const fieldsOf = (row: Row): string[] => String(Object.values(row)[0]).split('\t').slice(1);

export const optionalNumber = (field: string | undefined): number | undefined => (field ? Number(field) : undefined);

/** Any unusual character becomes an escape, so that no library reads a `?` or `$` in it as a placeholder. */
export function quoteName(name: string): string {
  const escaped = name.replace(/[^\w-]/gu, (each) => `\\+${each.codePointAt(0)!.toString(16).padStart(6, '0')}`);
  return escaped === name ? `"${name}"` : `U&"${escaped}"`;
}

/** PostgreSQL's text holds no NUL or lone surrogate. Ordinary text stays as it is, and no two texts become one. */
export const storable = (text: string): string => JSON.stringify(text).slice(1, -1);
