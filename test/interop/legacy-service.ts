// A service written for Nest's RMQ transport, and what its callers see. It imports nothing of ours.
import { AsyncLocalStorage } from 'node:async_hooks';
import {
  BadRequestException,
  Catch,
  Controller,
  HttpException,
  ParseIntPipe,
  UseFilters,
  UseGuards,
  UseInterceptors,
} from '@nestjs/common';
import {
  BaseRpcExceptionFilter,
  Ctx,
  MessagePattern,
  Payload,
  RmqContext,
  RmqRecordBuilder,
  RpcException,
  Transport,
} from '@nestjs/microservices';
import { concat, EMPTY, interval, map, of, range, Subject, take, throwError } from 'rxjs';

class OutOfStock extends Error {
  code = 'OUT_OF_STOCK';
}

function filter(types, handle) {
  @Catch(...types)
  class Filter {
    catch(error, host) {
      return handle(error, host);
    }
  }
  return UseFilters(Filter);
}

const outsideAnyRequest = AsyncLocalStorage.snapshot();
const wrapped = { intercept: (_context, next) => next.handle().pipe(map((value) => ({ wrapped: value }))) };

@Controller()
export class LegacyService {
  @MessagePattern('echo')
  echo(data) {
    return data.value;
  }

  @MessagePattern({ role: 'math', cmd: 'sum' })
  async sum(@Payload() numbers) {
    return numbers.reduce((a, b) => a + b);
  }

  @MessagePattern(42)
  numbered() {
    return 'number';
  }

  @MessagePattern('rmq', Transport.RMQ)
  rmq() {
    return 'rmq';
  }

  @MessagePattern('rmq', Transport.TCP)
  sameOnTcp() {
    return 'tcp';
  }

  @MessagePattern('kafka', Transport.KAFKA)
  kafka() {
    return 'kafka';
  }

  @MessagePattern('count')
  count(length) {
    return length === 0 ? EMPTY : range(0, length);
  }

  @MessagePattern('tick')
  async tick() {
    return interval(2).pipe(take(3));
  }

  @MessagePattern('break')
  break() {
    return concat(
      of(1, 2),
      throwError(() => new RpcException('broke')),
    );
  }

  @MessagePattern('feed')
  feed() {
    const feed = new Subject();
    setImmediate(() => outsideAnyRequest(() => feed.error(new RpcException('feed ended'))));
    return feed;
  }

  @MessagePattern('refuse')
  refuse({ content }) {
    throw new RpcException(content);
  }

  @MessagePattern('crash')
  async crash() {
    throw new Error('secret');
  }

  @MessagePattern('http')
  http() {
    throw new BadRequestException('secret');
  }

  @MessagePattern('guarded')
  @UseGuards({ canActivate: (context) => context.switchToRpc().getData().id !== 'intruder' })
  @UseInterceptors(wrapped)
  guarded(@Payload('id', new ParseIntPipe({ exceptionFactory: () => new RpcException('not a number') })) id) {
    return id + 1;
  }

  @MessagePattern('filter.content')
  @filter([RpcException], (error) => throwError(() => error.getError()))
  filterContent() {
    throw new RpcException('plain');
  }

  @MessagePattern('filter.value')
  @filter([], () => of('fallback'))
  filterValue() {
    throw new Error('secret');
  }

  @MessagePattern('filter.wrap')
  @filter([HttpException], (error) => throwError(() => new RpcException(error.getResponse())))
  filterWrap() {
    throw new BadRequestException('no sku');
  }

  @MessagePattern('filter.same')
  @filter([OutOfStock], (error) => throwError(() => error))
  filterSame() {
    throw new OutOfStock();
  }

  @MessagePattern('filter.other')
  @filter([HttpException], () => of('not for this error'))
  filterOther() {
    throw new OutOfStock();
  }

  @MessagePattern('filter.base')
  @filter([], (error, host) => new BaseRpcExceptionFilter().catch(error, host))
  filterBase() {
    throw new OutOfStock();
  }

  @MessagePattern('filter.throws')
  @filter([], (error) => Promise.reject(error))
  filterThrows() {
    throw new OutOfStock();
  }

  @MessagePattern({ cmd: 'context' })
  context(@Payload() data, @Ctx() context: RmqContext) {
    const { properties, fields, content } = context.getMessage();
    return {
      data,
      isRmqContext: context instanceof RmqContext,
      pattern: context.getPattern(),
      sent: JSON.parse(content.toString()).data,
      exchange: fields.exchange,
      redelivered: fields.redelivered,
      tenant: properties.headers.tenant,
      priority: properties.priority,
      type: properties.type,
    };
  }

  @MessagePattern('record')
  record(options) {
    return new RmqRecordBuilder({ ok: true }).setOptions(options).build();
  }
}

const values = (...values) => ({ values });
const failure = (error, ...values) => ({ values, error });
const stated = (message) => ({ status: 'error', message });
const BLANK = failure(stated('Internal server error'));
const UNSERVED = failure('There is no matching message handler defined in the remote service.');
const MISLABELLED = { contentType: 'text/plain', contentEncoding: 'gzip' };
const record = (data, options) => new RmqRecordBuilder(data).setOptions(options).build();

/** By name: the pattern, the data, and what a subscriber to `send` sees. */
export const CALLS: Record<string, [pattern: unknown, data: unknown, seen: unknown]> = {
  'an object': ['echo', { value: { text: 'żółw 🐢', err: 1 } }, values({ text: 'żółw 🐢', err: 1 })],
  'a zero': ['echo', { value: 0 }, values(0)],
  'a false': ['echo', { value: false }, values(false)],
  'a null': ['echo', { value: null }, values(null)],
  'an empty string': ['echo', { value: '' }, values('')],
  'no result': ['echo', {}, values()],
  'a Buffer': ['echo', { value: Buffer.from([1]) }, values({ type: 'Buffer', data: [1] })],
  'an object pattern': [{ role: 'math', cmd: 'sum' }, [1, 2], values(3)],
  'an object pattern in another key order': [{ cmd: 'sum', role: 'math' }, [3, 4], values(7)],
  'a number pattern': [42, {}, values('number')],
  'Transport.RMQ beside the same pattern on TCP': ['rmq', {}, values('rmq')],
  'a pattern of another transport': ['kafka', {}, UNSERVED],
  'an unknown pattern': ['unknown', {}, UNSERVED],
  'an empty stream': ['count', 0, values()],
  'a long stream': ['count', 600, values(...Array(600).keys())],
  'a stream over time': ['tick', {}, values(0, 1, 2)],
  'a stream that breaks': ['break', {}, failure(stated('broke'), 1, 2)],
  'a stream that is broken from outside': ['feed', {}, failure(stated('feed ended'))],
  'an RpcException with text': ['refuse', { content: 'no' }, failure(stated('no'))],
  'an RpcException with an object': ['refuse', { content: { code: 7 } }, failure({ code: 7 })],
  'an Error': ['crash', {}, BLANK],
  'an HttpException': ['http', {}, BLANK],
  'a guard, a pipe and an interceptor': ['guarded', { id: '6' }, values({ wrapped: 7 })],
  "a guard's refusal": ['guarded', { id: 'intruder' }, failure(stated('Forbidden resource'))],
  "a pipe's refusal": ['guarded', { id: 'x' }, failure(stated('not a number'))],
  'a filter that unwraps': ['filter.content', {}, failure('plain')],
  'a filter that answers': ['filter.value', {}, values('fallback')],
  'a filter that wraps in an RpcException': [
    'filter.wrap',
    {},
    failure({ error: { error: 'Bad Request', message: 'no sku', statusCode: 400 }, message: 'no sku' }),
  ],
  'a filter that passes the error on': ['filter.same', {}, failure({ code: 'OUT_OF_STOCK' })],
  'a filter for another error': ['filter.other', {}, BLANK],
  "a filter that calls Nest's own": ['filter.base', {}, BLANK],
  'a filter that fails': ['filter.throws', {}, BLANK],
  'an RmqRecord and an RmqContext': [
    { cmd: 'context' },
    record('hi', { headers: { tenant: 'a' }, priority: 3, type: 'probe', expiration: '9000', persistent: true }),
    values({
      data: 'hi',
      isRmqContext: true,
      pattern: '{"cmd":"context"}',
      sent: 'hi',
      exchange: '',
      redelivered: false,
      tenant: 'a',
      priority: 3,
      type: 'probe',
    }),
  ],
  'a request whose record names another format': ['echo', record({ value: 1 }, MISLABELLED), values(1)],
  'a reply as an RmqRecord': ['record', { headers: { a: 'b' } }, values({ ok: true })],
  'a reply whose record names another format': ['record', MISLABELLED, values({ ok: true })],
};
