// Proof that the checks can fail. The application runs with the options under `sabotage`, and the checks expect the others.
import { SABOTAGED_SCHEDULES } from './schedules.js';

const handler = { takes: '1s' };
const backlog = { do: 'publish', count: 8, keys: 8 };
const outage = { do: 'outage', for: '1m' };
const breaker = { failures: 2, coolDown: '30s' };

const hotKey = { do: 'publish', count: 8 };
const failure = { do: 'publish', fault: 'failsOnce' };
const partitioned = { queue: { partitions: 2 } };
const keyed = { queue: { singleActiveConsumer: true }, consumer: { orderBy: true }, deadLetter: { retry: ['1d'] } };

const sabotaged = (options, sabotage, events = [backlog]) => ({ ...options, sabotage, handler, events });

export const SABOTAGED = {
  ...SABOTAGED_SCHEDULES,
  lost: sabotaged({}, { consumer: { ack: 'on-delivery' } }, [backlog, { after: '10ms', do: 'kill' }]),
  stalled: sabotaged({}, { consumer: { rateLimit: { max: 1, per: '1h' } } }),
  'handled-twice': sabotaged({}, { consumer: { ack: 'manual' } }),
  'healthy-dead-lettered': sabotaged({ consumer: { breaker } }, { consumer: {} }, [outage, backlog]),
  'out-of-order': sabotaged(
    { queue: { partitions: 2 }, deadLetter: { retry: ['1m'] } },
    { deadLetter: { retry: ['1m'], keepOrder: false } },
    [failure, backlog],
  ),
  'key-runs-twice-at-once': sabotaged({ consumer: { orderBy: true } }, { consumer: {} }, [backlog, backlog]),
  concurrency: sabotaged({ consumer: { concurrency: 2 } }, { consumer: { concurrency: 3 } }),
  'batch-size': sabotaged(
    { consumer: { batch: { size: 2, wait: '1s' } } },
    { consumer: { batch: { size: 3, wait: '1s' } } },
  ),
  'rate-limit': sabotaged(
    { consumer: { rateLimit: { max: 2, per: '1m' } } },
    { consumer: { rateLimit: { max: 2, per: '50s' } } },
  ),
  'key-concurrency': sabotaged(
    { ...partitioned, consumer: { perKey: { concurrency: [2, 3] } } },
    { consumer: { perKey: { concurrency: 3 } } },
    [hotKey],
  ),
  'key-rate-limit': sabotaged(
    { ...partitioned, consumer: { perKey: { rateLimit: [{ max: 2, per: '1m' }, null] } } },
    { consumer: { perKey: { rateLimit: { max: 2, per: '50s' } } } },
    [hotKey],
  ),
  'retry-too-early': sabotaged(keyed, { deadLetter: { retry: ['23h'] } }, [failure]),
  'wrong-attempt': sabotaged(keyed, { deletesLibraryQueues: true }, [
    failure,
    { after: '1m', do: 'deploy', stopsFirst: true },
  ]),
  'key-holds-up-others': sabotaged(keyed, { queue: {}, consumer: { orderBy: true, prefetch: 3 } }, [
    failure,
    hotKey,
    backlog,
  ]),
  'group-runs-on-two-instances': sabotaged({ queue: { type: 'stream' }, instances: 2 }, { queue: {} }),
  'gap-without-cause': sabotaged({ queue: { type: 'stream' } }, { queue: { type: 'stream', maxAge: '1m' } }, [
    { do: 'pause', for: '1h' },
    { ...backlog, after: '1s' },
    { ...backlog, after: '10m' },
  ]),
  'not-replayed': sabotaged({ operator: { replays: 'all', transform: true } }, { operator: { replays: 'all' } }, [
    { ...backlog, fault: 'isRefused' },
  ]),
  'replayed-twice': sabotaged({ operator: { replays: 'ids', transform: true } }, { consumer: { ack: 'manual' } }, [
    { ...backlog, fault: 'isRefused' },
  ]),
  'breaker-lets-calls-through': sabotaged(
    { consumer: { breaker } },
    { consumer: { breaker: { ...breaker, coolDown: '1s' } } },
    [outage, backlog],
  ),
  'breaker-stays-open': sabotaged(
    { consumer: { breaker } },
    { consumer: { breaker: { ...breaker, coolDown: '10m' } } },
    [
      { ...backlog, fault: 'throws' },
      { ...backlog, after: '5s' },
    ],
  ),
};
