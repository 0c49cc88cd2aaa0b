import { EventEmitter } from 'node:events';
import { setImmediate } from 'node:timers/promises';
import { afterEach, expect, jest, test } from '@jest/globals';
import type { Channel } from 'amqplib';
import { AmqpChannel } from '../../lib/broker/amqp/amqp-channel.js';
import type { WriteBatcher } from '../../lib/broker/amqp/write-batcher.js';

afterEach(() => void jest.useRealTimers());

test.each(['real', 'fake'])('a drain is reported after the call that caused it, under %s timers', async (timers) => {
  const channel = Object.assign(new EventEmitter(), { rpc: jest.fn(), sendMessage: jest.fn() });
  const drained = jest.fn();
  new AmqpChannel(channel as unknown as Channel, { drained }, {} as WriteBatcher);
  if (timers === 'fake') jest.useFakeTimers();

  channel.emit('drain');
  expect(drained).not.toHaveBeenCalled();
  await setImmediate();
  expect(drained).toHaveBeenCalledTimes(1);
});
