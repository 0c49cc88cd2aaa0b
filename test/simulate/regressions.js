// Scenarios that once failed. `--regressions` runs them all, and `--replay <name>` traces one.
const quick = { takes: '2ms' };
const publish = (count, more) => ({ do: 'publish', count, ...more });
const crasher = publish(1, { fault: 'crashes' });

export const REGRESSIONS = {
  'crash-is-logged': { handler: quick, events: [crasher] },

  'crash-on-partitions': { queue: { partitions: 1 }, handler: quick, events: [crasher, publish(1)] },

  'crash-on-single-active-consumer': {
    queue: { singleActiveConsumer: true },
    handler: quick,
    events: [crasher, publish(1)],
  },

  'crash-with-manual-acks': { consumer: { ack: 'manual' }, handler: quick, events: [crasher, publish(1)] },

  'crash-in-a-batch': { consumer: { batch: { size: 3, wait: '10ms' } }, handler: quick, events: [crasher, publish(2)] },

  'crash-on-classic-queue': { queue: { type: 'classic' }, handler: quick, events: [crasher] },

  'rolling-deploys-with-a-backlog': {
    instances: 4,
    queue: { partitions: 1 },
    handler: { takes: '40s' },
    events: [publish(30), { do: 'deploy', times: 6, every: '100ms' }],
  },

  'lost-connections-with-a-backlog': {
    queue: { partitions: 1 },
    handler: { takes: '5s' },
    events: [publish(30), { do: 'disconnect', times: 24, every: '2s' }],
  },

  'long-outage-with-a-breaker': {
    queue: { partitions: 1 },
    consumer: { breaker: { failures: 1, coolDown: '10m' } },
    handler: quick,
    events: [{ do: 'outage', for: '7h' }, publish(3, { keys: 2 })],
  },

  'long-outage-with-defer': {
    queue: { partitions: 1 },
    handler: { ...quick, inOutage: 'defers', defersFor: '10m' },
    events: [{ do: 'outage', for: '7h' }, publish(2)],
  },

  'bad-messages-hold-the-breaker-open': {
    consumer: { breaker: { failures: 1, coolDown: '30s' } },
    handler: quick,
    events: [publish(25, { fault: 'throws' }), publish(1, { after: '5s' })],
  },

  'rate-limit-with-slow-confirms': {
    consumer: { rateLimit: { max: 10, per: '1s' } },
    handler: quick,
    events: [{ do: 'slowConfirms', by: '700ms', for: '10m' }, publish(3)],
  },

  'failure-during-shutdown-keeps-its-attempt': {
    queue: { partitions: 1 },
    deadLetter: { retry: ['1m'] },
    handler: quick,
    events: [publish(1, { fault: 'throws' }), { do: 'deploy' }],
  },

  'key-rate-limit-with-a-suspect-that-waits-for-its-turn': {
    instances: 2,
    queue: { partitions: 4 },
    consumer: {
      perKey: {
        rateLimit: [
          { max: 3, per: '1m' },
          { max: 3, per: '1s' },
          { max: 1, per: '1m' },
        ],
      },
      breaker: { failures: 1, coolDown: '30s' },
      timeout: '80s',
    },
    deadLetter: { retry: ['4m', '30s', '4m'] },
    handler: { takes: '40s' },
    events: [
      publish(1),
      publish(1, { after: '1m', fault: 'crashesAtOnce' }),
      { after: '5s', do: 'stopBroker', for: '10s' },
      { after: '10ms', do: 'outage', for: '1s' },
      publish(30, { after: '5s', keys: 20 }),
    ],
  },

  'key-keeps-its-turn-across-a-requeue': {
    queue: { partitions: 1 },
    consumer: { rateLimit: { max: 1, per: '1h' } },
    handler: quick,
    events: [publish(12, { keys: 1 }), publish(2, { keys: 2 })],
  },

  'long-job-with-a-backlog-behind-it': {
    queue: { partitions: 1 },
    handler: quick,
    events: [publish(1, { takes: '10m' }), publish(120), publish(2, { after: '1m', keys: 2 })],
  },

  'wait-for-a-permit-is-no-hanging-handler': {
    queue: { type: 'classic', partitions: 2 },
    consumer: {
      concurrency: 5,
      rateLimit: { max: 10, per: '1h' },
      perKey: { rateLimit: { max: 10, per: '1h' } },
    },
    handler: quick,
    events: [publish(8, { after: '300ms', keys: 2 }), { after: '1ms', do: 'slowConfirms', by: '5s', for: '10m' }],
  },

  'hot-key-with-a-prefetch-of-one': {
    queue: { partitions: 1 },
    consumer: { prefetch: 1 },
    handler: { takes: '40s' },
    events: [publish(20), publish(2, { keys: 2 })],
  },

  'crash-behind-an-hourly-rate-limit': {
    broker: '3.10',
    queue: { partitions: 4 },
    consumer: { rateLimit: { max: 3, per: '1h' }, timeout: '2m', ack: 'manual' },
    handler: { takes: '1s' },
    events: [
      publish(3, { after: '1s', keys: 5 }),
      publish(15, { after: '1s', keys: 5 }),
      publish(1, { after: '1s', keys: 1, fault: 'crashes' }),
      { after: '1s', do: 'disconnect', instance: 1, times: 6, every: '30s' },
    ],
  },

  'failed-batch-keeps-its-order': {
    queue: { partitions: 1 },
    consumer: { batch: { size: 2, wait: '10ms' } },
    deadLetter: { retry: ['100ms', '100ms'] },
    handler: quick,
    events: [publish(2, { fault: 'throws' })],
  },

  'early-ack-is-not-repeated-on-a-renewed-channel': {
    broker: '4.3',
    queue: { partitions: 1 },
    consumer: { prefetch: 1, ack: 'on-delivery' },
    handler: { takes: '1s' },
    events: [
      { do: 'publish', count: 5, keys: 1, fault: 'throws' },
      { after: '300ms', do: 'outage', for: '1s' },
      { do: 'pause', for: '1s' },
    ],
  },

  'permit-is-renewed-before-an-early-ack': {
    broker: '4.3',
    consumer: { rateLimit: { max: 1, per: '1m' }, ack: 'on-delivery' },
    handler: { takes: '2ms' },
    events: [
      { do: 'publish', count: 3, keys: 1 },
      { do: 'disconnect', instance: 0, times: 6, every: '30s' },
      { do: 'slowConfirms', by: '700ms', for: '10m' },
    ],
  },

  'call-that-outlasts-an-outage-uses-no-attempt': {
    broker: '4.3',
    queue: { partitions: 1 },
    consumer: { breaker: { failures: 3, coolDown: '12s' } },
    handler: { takes: '40s' },
    events: [
      { do: 'publish', count: 1, keys: 1, fault: 'throws' },
      { do: 'publish', count: 8, keys: 2 },
      { do: 'outage', for: '10m' },
    ],
  },

  'bad-message-comes-back-after-a-crash': {
    broker: '4.3',
    queue: { partitions: 1 },
    consumer: { breaker: { failures: 1, coolDown: '1s' } },
    handler: { takes: '2ms' },
    events: [
      { do: 'publish', count: 1, keys: 1, fault: 'throws' },
      { do: 'publish', count: 1, keys: 1, fault: 'crashesAtOnce' },
    ],
  },

  'crash-behind-a-bad-message-with-a-breaker': {
    broker: '4.3',
    consumer: { concurrency: 1, breaker: { failures: 3, coolDown: '1s' } },
    handler: { takes: '2ms' },
    events: [
      { do: 'publish', count: 1, keys: 1, fault: 'throws' },
      { do: 'publish', count: 1, keys: 1, fault: 'crashes' },
    ],
  },

  'breaker-opens-while-suspects-wait-for-their-turn': {
    broker: '4.3',
    consumer: { breaker: { failures: 1, coolDown: '1s' } },
    handler: { takes: '2ms' },
    events: [
      { do: 'publish' },
      { do: 'publish', count: 1 },
      { do: 'publish', count: 2, keys: 2 },
      { do: 'publish', count: 8, keys: 1 },
      { do: 'outage', for: '10s' },
      { do: 'publish', count: 1, keys: 1, fault: 'crashes' },
    ],
  },

  'key-with-more-concurrency-gets-no-more-turns': {
    broker: '4.3',
    queue: { singleActiveConsumer: true },
    consumer: { concurrency: 1, orderBy: true, perKey: { concurrency: [1, 5] }, timeout: '80s' },
    handler: { takes: '40s' },
    events: [{ do: 'publish', count: 25, keys: 2, fault: 'hangs' }],
  },

  'backlogs-of-as-many-keys-as-the-prefetch': {
    broker: '4.3',
    queue: { singleActiveConsumer: true },
    consumer: { prefetch: 2, concurrency: 2, orderBy: true, rateLimit: { max: 1, per: '1m' } },
    handler: { takes: '2ms' },
    events: [
      { do: 'publish', count: 8, keys: 2 },
      { do: 'publish', count: 3, keys: 5 },
    ],
  },

  'batch-keeps-its-attempt-in-a-long-memory-alarm': {
    broker: '4.3',
    instances: 2,
    queue: { partitions: 1 },
    consumer: { batch: { size: 2, wait: '10ms' } },
    deadLetter: { retry: ['100ms'] },
    handler: { takes: '2ms' },
    events: [
      { do: 'publish', count: 8, keys: 1 },
      { do: 'outage', for: '1s' },
      { after: '300ms', do: 'memoryAlarm', for: '40m' },
    ],
  },

  'retry-keeps-its-attempt-in-a-long-memory-alarm': {
    broker: '4.3',
    instances: 2,
    queue: { partitions: 1 },
    consumer: { rateLimit: { max: 1, per: '200ms' } },
    deadLetter: { retry: ['1s'] },
    handler: { takes: '2ms' },
    events: [
      { do: 'outage', for: '1s' },
      { do: 'publish', count: 1, keys: 1 },
      { after: '300ms', do: 'memoryAlarm', for: '40m' },
    ],
  },

  'key-keeps-its-rate-limit-in-a-long-memory-alarm': {
    broker: '4.3',
    instances: 2,
    queue: { singleActiveConsumer: true },
    consumer: { orderBy: true, perKey: { rateLimit: [{ max: 1, per: '1h' }, null] } },
    handler: { takes: '2ms' },
    events: [
      { do: 'publish', count: 12 },
      { do: 'memoryAlarm', for: '40m' },
    ],
  },

  'stream-message-that-crashes-is-dead-lettered-alone': {
    instances: 2,
    queue: { type: 'stream' },
    consumer: { concurrency: 5 },
    handler: { takes: '20ms' },
    events: [
      { do: 'publish', count: 120 },
      { do: 'publish', fault: 'crashes' },
      { do: 'publish', count: 30 },
    ],
  },

  'group-does-not-pass-an-unconfirmed-dead-letter': {
    queue: { type: 'stream' },
    consumer: { concurrency: 5 },
    handler: { takes: '1s' },
    events: [
      { do: 'publish', fault: 'isRefused' },
      { do: 'publish', count: 3 },
      { after: '10ms', do: 'memoryAlarm', for: '10s' },
      { after: '5s', do: 'kill' },
    ],
  },

  'hung-handler-keeps-its-key-until-its-dead-letter-is-confirmed': {
    queue: { partitions: 1 },
    consumer: { timeout: '1s' },
    handler: { takes: '2ms', inOutage: 'hangs' },
    events: [
      { do: 'publish', count: 3, keys: 1 },
      { do: 'memoryAlarm', for: '40m' },
      { do: 'outage', for: '1s' },
    ],
  },

  'crash-is-seen-though-another-instance-started-since': {
    instances: 3,
    queue: { type: 'classic' },
    consumer: { batch: { size: 3, wait: '1s' }, breaker: { failures: 1, coolDown: '2s' } },
    handler: { takes: '2ms' },
    events: [
      { do: 'publish', count: 1, keys: 1, fault: 'crashes' },
      { do: 'publish', count: 3, keys: 1 },
      { do: 'outage', for: '1m' },
    ],
  },

  'retry-keeps-its-wait-when-it-is-requeued-in-an-alarm': {
    broker: '4.3',
    instances: 2,
    consumer: { orderBy: true },
    deadLetter: { retry: ['40m'] },
    handler: { takes: '2ms' },
    events: [
      { do: 'publish', count: 1, keys: 1, fault: 'throws' },
      { after: '300ms', do: 'publish', count: 8, keys: 1 },
      { do: 'memoryAlarm', for: '40m' },
      { do: 'deploy' },
    ],
  },

  'downtime-begins-with-a-kill-at-the-moment-of-a-tick': {
    handler: {},
    schedule: { cron: '*/5 0-2 0 1 1 *', takes: '2ms' },
    events: [
      { after: '5s', do: 'kill' },
      { after: '1ms', do: 'stopBroker', for: '1m' },
    ],
  },

  'expression-changes-at-the-moment-of-a-tick': {
    handler: {},
    schedule: { cron: '0-29 0 0 1 1 *', changesTo: '*/5 0-2 0 1 1 *', takes: '2ms' },
    events: [{ after: '1s', do: 'deploy' }],
  },

  'expression-changes-at-a-tick-with-no-instance-running': {
    handler: {},
    schedule: { cron: '*/5 0-2 0 1 1 *', changesTo: '*/20 0-14 0 1 1 *', takes: '2ms' },
    events: [{ after: '5s', do: 'deploy', stopsFirst: true }],
  },

  'expression-changes-after-a-slow-shutdown': {
    handler: {},
    schedule: { cron: '0-29 0 0 1 1 *', changesTo: '*/5 0-2 0 1 1 *', takes: '7s' },
    events: [{ after: '5001ms', do: 'deploy', stopsFirst: true }],
  },
};
