import { types } from 'node:util';
import { destinationOf } from '../message/compose.js';
import { isRecord } from '../util/checks.js';
import { RpcRemoteError } from '../util/errors.js';
import { ContractError, listPaths, type ContractIssue } from './contract-error.js';
import { payloadSchemaOf, type Contract, type RpcContract } from './contract.js';
import type { Schema, SchemaIssue, SchemaResult } from './schema.js';

const DATE_ADVICE = ' A Date travels as ISO text, so its schema must take that, as z.coerce.date() does.';

function toIssue({ message, path = [] }: SchemaIssue): ContractIssue {
  const keys = Array.from(path, (segment) => (typeof segment === 'object' ? segment.key : segment));
  return { path: keys.map((key) => (typeof key === 'number' ? key : String(key))), message };
}

const valueAt = (root: unknown, { path }: ContractIssue): unknown =>
  path.reduce((value, key) => Reflect.get(Object(value), key), root);

/** Gives the schema's output, in a promise only if the schema is asynchronous. */
function check(contract: Contract, part: string, schema: Schema, value: unknown, original?: unknown): unknown {
  const outputOf = (result: SchemaResult): unknown => {
    if (!result.issues) return result.value;
    const issues = Array.from(result.issues, toIssue);
    const advice = issues.some((issue) => types.isDate(valueAt(original, issue))) ? DATE_ADVICE : '';
    throw new ContractError(
      `The ${part} ${destinationOf(contract)} breaks its contract at ${listPaths(issues)}.${advice}`,
      issues,
    );
  };
  const result = schema['~standard'].validate(value);
  return 'then' in result ? Promise.resolve(result).then(outputOf) : outputOf(result);
}

/**
 * A sender checks what it has encoded, read back, because that is all that the receiver will have. It passes the
 * `original` too, so that the error can say what the encoding changed.
 */
export const checkPayload = (contract: Contract, decoded: unknown, original?: unknown): unknown =>
  check(
    contract,
    contract.kind === 'event' ? 'event for' : 'request for',
    payloadSchemaOf(contract),
    decoded,
    original,
  );

/** As `checkPayload`. */
export const checkReply = (contract: RpcContract, decoded: unknown, original?: unknown): unknown =>
  check(contract, 'reply from', contract.response, decoded, original);

const isKey = (key: unknown): key is string | number => typeof key === 'string' || typeof key === 'number';

/**
 * Turns a contract violation that the handler's side reported into the same kind of error that the caller's own check
 * throws.
 */
export function reviveContractError(error: unknown): unknown {
  const details = error instanceof RpcRemoteError && error.details;
  if (!isRecord(details) || details.code !== 'CONTRACT' || !Array.isArray(details.issues)) return error;
  const issues = details.issues.map((issue: unknown) => {
    const path = isRecord(issue) && Array.isArray(issue.path) ? issue.path.filter(isKey) : [];
    return { path, message: "Refused by the handler's contract" };
  });
  return new ContractError((error as Error).message, issues);
}
