import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { ConsumerChannel } from '../../lib/receiving/consumer-channel.js';

const turn = async () => {
  for (let ticks = 0; ticks < 12; ticks++) await Promise.resolve();
};

/** A queue with one consumer, whose every answer waits for `step`. Messages with the same body are identical. */
function fakeQueue(bodies: number[]) {
  const answers: (() => void)[] = [];
  const timers = new Set<() => void>();
  const answer = <T>(value?: T) => new Promise<T | undefined>((resolve) => answers.push(() => resolve(value)));
  let deliver: (() => void) | undefined;
  const open = () => {
    const unacked = new Map<number, { body: number; redelivered: boolean }>();
    let lastTag = 0;
    // Like a quorum queue, it may forget the acks that come just before the close.
    let unsaved: number[] = [];
    const save = (tags: number[]) => {
      for (const tag of tags) {
        queue.acked.push(unacked.get(tag)!.body);
        unacked.delete(tag);
      }
    };
    const port = {
      isOpen: true,
      ack(tag: number, multiple: boolean) {
        const outstanding = [...unacked.keys()].filter((each) => !unsaved.includes(each));
        expect([port.isOpen, outstanding.includes(tag)]).toEqual([true, true]);
        unsaved.push(...outstanding.filter((each) => each === tag || (multiple && each < tag)));
      },
      setPrefetch: () => answer(),
      saveAcks: () => (save(unsaved.splice(0)), answer()),
      consume() {
        deliver = () => {
          const message = queue.ready.shift();
          if (!message) return;
          unacked.set(++lastTag, message);
          const { body, redelivered } = message;
          const headers = redelivered ? { 'x-delivery-count': lastTag, a: 1 } : { a: 1 };
          const delivery = { tag: lastTag, redelivered, content: Buffer.of(body), properties: { headers } };
          if (channel.uses(port as never) && channel.received(delivery as never)) queue.held.push(delivery);
        };
        return answer();
      },
      close() {
        port.isOpen = false;
        deliver = undefined;
        unsaved = [];
        queue.ready.unshift(...Array.from(unacked.values(), ({ body }) => ({ body, redelivered: true })));
        return answer();
      },
    };
    return port;
  };
  const clock = {
    defer: (task) => answers.push(task),
    setTimer: (_delay, task) => (timers.add(task), { cancel: () => timers.delete(task) }),
  };
  const channel = new ConsumerChannel(open() as never, 100, clock as never);
  const port = () => channel.port as unknown as ReturnType<typeof open>;
  const queue = {
    channel,
    timers,
    port,
    ready: bodies.map((body) => ({ body, redelivered: false })),
    acked: [] as number[],
    held: [] as { tag: number; content: Buffer }[],
    renew: () =>
      channel.renew({
        saveAcks: () => port().saveAcks(),
        open: () => answer(open()) as never,
        consume: () => port().consume(),
      }),
    deliver: () => deliver?.(),
    step: () => (answers.shift()?.(), turn()),
    async rest() {
      do {
        await queue.step();
        while (deliver && queue.ready.length > 0) deliver();
        await turn();
        if (answers.length === 0) for (const timer of [...timers]) timer();
        await turn();
      } while (answers.length > 0 || channel.renewal);
    },
  };
  void port().consume();
  return queue;
}

const sorted = (bodies: number[]) => [...bodies].sort((a, b) => a - b);

test('through any renewals, a message is handed out once, and the broker gets the acks of just those that were acked', async () => {
  const actions = fc.constantFrom('deliver', 'deliver', 'deliver', 'step', 'step', 'step', 'ack', 'renew', 'expire');
  const scripts = fc.array(fc.tuple(actions, fc.nat()), { maxLength: 120, size: 'max' });
  const check = async (numbers: number[], script: [string, number][], isLossy: boolean) => {
    // A message can expire only if it has no twin, which could take its place.
    const bodies = isLossy ? numbers.map((_number, index) => index) : numbers;
    const queue = fakeQueue(bodies);
    const { channel, held } = queue;
    const [acked, expired]: number[][] = [[], []];
    const results: Promise<boolean>[] = [];

    for (const [action, pick] of script) {
      if (action === 'deliver') queue.deliver();
      else if (action === 'step') await queue.step();
      else if (action === 'renew' && !channel.renewal) results.push(queue.renew());
      else if (action === 'expire' && isLossy && queue.ready[0]?.redelivered) expired.push(queue.ready.shift()!.body);
      else if (action === 'expire') for (const timer of isLossy ? [...queue.timers] : []) timer();
      else if (action === 'ack' && held.length > 0) {
        const [{ tag, content }] = held.splice(pick % held.length, 1);
        acked.push(content[0]);
        channel.ack(tag);
      }
    }
    await queue.rest();
    void queue.port().saveAcks();

    const surviving = (all: number[]) => sorted(all.filter((body) => !expired.includes(body)));
    const heldBodies = held.map(({ content }) => content[0]);
    expect(surviving([...acked, ...heldBodies])).toEqual(surviving(bodies));
    expect(sorted(queue.acked)).toEqual(surviving(acked));
    expect([channel.unsettledCount, queue.timers.size]).toEqual([held.length, 0]);
    if (isLossy) expect(heldBodies).toEqual(sorted(heldBodies));
    else expect(await Promise.all(results)).not.toContain(false);
  };
  const messages = fc.array(fc.nat(3), { maxLength: 25, size: 'max' });
  await fc.assert(fc.asyncProperty(messages, scripts, fc.boolean(), check), { seed: 1, numRuns: 300 });
});

test('after a delivery has not come again, its ack settles no other, even through a further renewal', async () => {
  const queue = fakeQueue([0, 1]);
  await queue.rest();
  const first = queue.renew();
  while (queue.ready.length === 0) await queue.step();
  queue.ready.shift();
  await queue.rest();

  const second = queue.renew();
  await queue.step();
  queue.channel.ack(queue.held[0].tag);
  await queue.rest();
  void queue.port().saveAcks();

  expect([await first, await second, queue.acked]).toEqual([false, false, []]);
});
