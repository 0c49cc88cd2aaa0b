import type { Schema } from '../contracts/schema.js';
import { isRecord } from '../util/checks.js';

export type JsonSchema = Record<string, unknown>;

/** Standard JSON Schema, which a Standard Schema may offer too. */
interface Convertible {
  jsonSchema?: { input(options: { target: string; libraryOptions?: object }): JsonSchema };
}

const DATE_TIME = { type: 'string', format: 'date-time' };

/**
 * Options for each schema library, so that dates become strings and types that JSON Schema cannot express accept any
 * value.
 */
const LENIENCE: Partial<Record<string, object>> = {
  zod: {
    unrepresentable: 'any',
    override({ zodSchema, jsonSchema }: { zodSchema: { _zod: { def: { type: string } } }; jsonSchema: JsonSchema }) {
      if (zodSchema._zod.def.type === 'date') Object.assign(jsonSchema, DATE_TIME);
    },
  },
  valibot: { errorMode: 'ignore' },
  arktype: { fallback: { date: () => DATE_TIME, default: ({ base }: { base: JsonSchema }) => base } },
};

/** No route's id ends in an underscore. */
const definitionId = (id: string, index: number): string => `${id}_${index + 1}_`;

const LOCAL_REFERENCE = /^#(?:\/(?:definitions|\$defs)\/([^/]+))?/;

/**
 * The JSON Schema of the payload under `id`, together with the definitions that it refers to. Inside a document, `#` is
 * no longer the schema's root, so references are rewritten to start from `base`. Throws if the library cannot convert
 * the schema.
 */
export function toJsonSchemas(schema: Schema, id: string, base: string): Record<string, JsonSchema> {
  const { vendor, jsonSchema } = schema['~standard'] as Schema['~standard'] & Convertible;
  if (!jsonSchema) {
    const cure = vendor === 'valibot' ? ' Wrap it in toStandardJsonSchema, from @valibot/to-json-schema.' : '';
    throw new Error(`Its ${vendor} schema offers no Standard JSON Schema.${cure}`);
  }
  const converted = jsonSchema.input({ target: 'draft-07', libraryOptions: LENIENCE[vendor] });
  const { $schema: _dialect, definitions, $defs, ...root } = converted;
  const named = Object.entries({ ...(isRecord(definitions) && definitions), ...(isRecord($defs) && $defs) });
  const ids = new Map(
    named.map(([name], index) => [name.replaceAll('~', '~0').replaceAll('/', '~1'), definitionId(id, index)]),
  );
  const rebase = (key: string, value: unknown): unknown =>
    key === '$ref' && typeof value === 'string'
      ? value.replace(
          LOCAL_REFERENCE,
          (_, name?: string) =>
            `${base}/${name === undefined ? id : (ids.get(name) ?? ids.get(decodeURIComponent(name)))}`,
        )
      : value;
  const schemas = {
    [id]: root,
    ...Object.fromEntries(named.map(([, each], index) => [definitionId(id, index), each])),
  };
  return JSON.parse(JSON.stringify(schemas, rebase)) as Record<string, JsonSchema>;
}
