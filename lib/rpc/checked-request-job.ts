import { types } from 'node:util';
import type { Failure } from '../consuming/pipeline/middleware-run.js';
import { checkReply } from '../contracts/check.js';
import { ContractError } from '../contracts/contract-error.js';
import type { RpcContract } from '../contracts/contract.js';
import { describeError, describeMessage } from '../message/describe.js';
import { ignore } from '../util/waiting.js';
import { bodyOf, type Reply, type ReplyBody } from './protocol.js';
import { RequestJob, type RequestHandler } from './request-job.js';

/**
 * Serves a request whose replies have a contract. Each value is encoded once, checked as it will arrive, and passed on
 * as its `ReplyBody`. What the handler does next waits behind an asynchronous check, to keep its order.
 */
export class CheckedRequestJob extends RequestJob {
  declare readonly handler: RequestHandler & { contract: RpcContract };
  private lastInLine?: Promise<void>;
  private waiting = 0;
  private breach?: { error: unknown };

  override next(value: unknown): void {
    // An exception filter that only logs emits `undefined`, which is not a reply.
    if (this.caught && value === undefined) return;
    this.caught = undefined;
    this.check(value, (body) => {
      // The handler may have thrown since.
      const { caught } = this;
      super.next(body);
      this.caught = caught;
    });
  }

  override result(value: unknown): void {
    if (this.caught && value === undefined) super.result(value);
    else this.check(value, (body) => super.result(body));
  }

  override complete(): void {
    this.inTurn(() => super.complete());
  }

  override error(filtered: unknown): void {
    this.inTurn(() => super.error(filtered));
  }

  override backlog(): Promise<unknown> | undefined {
    return this.waiting > 0 ? this.lastInLine!.then(() => super.backlog()) : super.backlog();
  }

  protected override write(reply: Reply): ReplyBody {
    if (!('value' in reply) || reply.value === undefined) return super.write(reply);
    const body = reply.value as ReplyBody;
    // An item's headers number it, and a lone result has none.
    if (reply.kind === 'item') body.properties.headers = super.write({ ...reply, value: undefined }).properties.headers;
    return body;
  }

  /**
   * Discloses only a violation of this handler's own contract. A `ContractError` from a call that the handler made is
   * treated like any other error.
   */
  protected override detailsOf(failure: Failure): unknown {
    const error = this.breach?.error;
    if (error !== failure.thrown || !(error instanceof ContractError)) return super.detailsOf(failure);
    this.services.logger.error(
      `${this.handler.name} failed on ${describeMessage(this.first)}: ${describeError(error)} — the caller is told.`,
    );
    return error;
  }

  private check(value: unknown, pass: (body: ReplyBody | undefined) => void): void {
    if (this.breach) return;
    try {
      const { codecs, limits } = this.services;
      if (this.waiting >= limits.bufferedMessages)
        throw new Error('The stream is too far ahead of its schema. Return an async iterable, which waits for it.');
      const body = bodyOf(value, codecs);
      const verdict = checkReply(this.handler.contract, codecs.decode(body), value);
      this.inTurn(() => pass(value === undefined ? value : body), types.isPromise(verdict) ? verdict : undefined);
    } catch (error) {
      this.inTurn(() => this.failContract(error));
    }
  }

  private inTurn(step: () => void, verdict?: Promise<unknown>): void {
    if (!verdict && this.waiting === 0) return this.breach ? undefined : step();
    verdict?.catch(ignore);
    this.waiting++;
    this.lastInLine = Promise.resolve(this.lastInLine)
      .then(() => verdict)
      .then(() => (this.breach ? undefined : step()))
      .catch((error: unknown) => this.failContract(error))
      .then(() => void this.waiting--);
  }

  private failContract(error: unknown): void {
    if (this.breach) return;
    this.breach = { error };
    this.caught = undefined;
    super.error(error);
  }
}
