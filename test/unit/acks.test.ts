import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { ConsumerChannel } from '../../lib/receiving/consumer-channel.js';

test('in any order of finishing, each finished delivery is acked once at the next flush, and no other', () => {
  const steps = fc.array(fc.tuple(fc.constantFrom('deliver', 'deliver', 'ack', 'ack', 'requeue', 'turn'), fc.nat()), {
    maxLength: 120,
    size: 'max',
  });
  const check = (script: [string, number][], prefetch: number) => {
    const atBroker = new Set<number>();
    const running: number[] = [];
    const tasks: (() => void)[] = [];
    const settle = (tag: number, multiple: boolean) => {
      expect(atBroker).toContain(tag);
      for (const each of atBroker) if (each === tag || (multiple && each < tag)) atBroker.delete(each);
    };
    const channel = new ConsumerChannel({ ack: settle, nack: settle } as never, prefetch, {
      defer: (task) => tasks.push(task),
    } as never);
    let lastTag = 0;

    for (const [step, pick] of [...script, ['turn', 0] as const]) {
      if (step === 'deliver') {
        atBroker.add(++lastTag);
        running.push(lastTag);
        channel.received({ tag: lastTag } as never);
      } else if (step === 'turn') {
        for (const task of tasks.splice(0)) task();
        expect([...atBroker]).toEqual(running);
      } else if (running.length > 0) {
        const [tag] = running.splice(pick % running.length, 1);
        if (step === 'requeue') channel.requeue([tag, ...running.splice(0, pick % 3)]);
        channel.ack(tag);
      }
    }
  };
  fc.assert(fc.property(steps, fc.integer({ min: 1, max: 100 }), check), { seed: 1, numRuns: 300 });
});

test('fifty acks go at once as one, and those behind an unfinished delivery do not cover it', () => {
  const sent = [];
  const port = { ack: (tag, multiple) => sent.push([tag, multiple]) };
  const channel = new ConsumerChannel(port as never, 200, { defer() {} } as never);
  for (let tag = 1; tag <= 101; tag++) channel.received({ tag } as never);

  for (let tag = 1; tag <= 50; tag++) channel.ack(tag);
  expect(sent.splice(0)).toEqual([[50, true]]);
  for (let tag = 52; tag <= 101; tag++) channel.ack(tag);
  expect(sent).toEqual(Array.from({ length: 50 }, (_, index) => [52 + index, false]));
});
