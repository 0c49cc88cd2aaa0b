import { hasReplyCode, ReplyCode } from '../../broker/broker-error.js';
import type { BrokerChannel } from '../../broker/port.js';
import type { ConnectionPair } from '../../connection/connection-pair.js';
import type { Connector } from '../../connection/connector.js';
import { browseLockOf } from '../../message/stored-format.js';
import { formatDuration } from '../../util/duration.js';
import { quote, RabbitError } from '../../util/errors.js';
import { realNow } from '../../util/real-time.js';
import { backoff, ignore, settlesWithin } from '../../util/waiting.js';
import { BROWSING } from './limits.js';
import { pause } from './queue-reader.js';

/** Another call or process is browsing or changing the same dead-letter queue. Try again later. */
export class DeadLettersBusyError extends RabbitError {
  override readonly name = 'DeadLettersBusyError';
  readonly code = 'DEAD_LETTERS_BUSY';
}

/** What the holder of a lock works with. */
export interface Lease {
  channel: BrokerChannel;
  pair: ConnectionPair;
  /** False for a user who may not declare the lock. That user only waits until the queue has no consumer. */
  isExclusive: boolean;
  /** Set while the holder waits for a filter, so that the filter itself can ask for the count. */
  count?: () => Promise<number>;
  /**
   * Set if requeued messages are not visible yet. The lock is then kept after the call, until the queue holds this
   * many.
   */
  keepUntilCount?: number;
}

async function onChannel<T>(pair: ConnectionPair, work: (channel: BrokerChannel) => Promise<T>): Promise<T> {
  const channel = await pair.consuming.openChannel();
  return work(channel).finally(() => channel.close());
}

/**
 * Lets one call at a time read or change a dead-letter queue, since each hides the messages that it holds from the others.
 * The lock is an exclusive queue on the connection that holds those messages. The broker frees both when the connection
 * ends, so a holder that has lost the lock cannot settle anything.
 */
export class DeadLetterLocks {
  /** A connection may declare its own exclusive queue twice, so its calls line up here first. */
  private readonly lastCall = new Map<string, Promise<unknown>>();
  private readonly leases = new Map<string, Lease>();

  constructor(private readonly connector: Connector) {}

  /** Set while a call on this connection has the queue. */
  leaseOn(queue: string): Lease | undefined {
    return this.leases.get(queue);
  }

  /** `action` completes "Cannot …". */
  hold<T>(queue: string, action: string, work: (lease: Lease) => Promise<T>): Promise<T> {
    const deadline = realNow() + BROWSING.lockWait;
    const before = this.lastCall.get(queue);
    let released: Promise<void> | undefined;
    const result = (async () => {
      if (before && !(await settlesWithin(BROWSING.lockWait, before))) throw busy(queue, action, 'another call');
      return this.connector.withConnection(action, async (pair) => {
        const isExclusive = await acquire(pair, queue, action, deadline);
        try {
          return await onChannel(pair, (channel) => {
            const lease = { channel, pair, isExclusive };
            this.leases.set(queue, lease);
            return work(lease);
          });
        } finally {
          const count = this.leases.get(queue)?.keepUntilCount;
          this.leases.delete(queue);
          const release = async (): Promise<void> => {
            if (isExclusive) await onChannel(pair, (channel) => channel.deleteQueue(browseLockOf(queue))).catch(ignore);
          };
          if (count === undefined) await release();
          else released = waitForCount(pair, queue, count).then(release, release);
        }
      });
    })();
    const ended = Promise.allSettled([before, result]).then(async () => {
      await released;
      if (this.lastCall.get(queue) === ended) this.lastCall.delete(queue);
    });
    this.lastCall.set(queue, ended);
    return result;
  }
}

function waitForCount(pair: ConnectionPair, queue: string, count: number): Promise<void> {
  const deadline = realNow() + BROWSING.longestHiding;
  return onChannel(pair, async (channel) => {
    while (realNow() < deadline && (await channel.checkQueue(queue)).messages < count) await pause(BROWSING.hidingPoll);
  });
}

/** Whether another connection has the lock. The broker logs either answer as an error, so ask seldom. */
export const isLockedElsewhere = (pair: ConnectionPair, queue: string): Promise<boolean> =>
  onChannel(pair, (channel) => channel.checkQueue(browseLockOf(queue))).then(
    () => false,
    (error: unknown) => hasReplyCode(error, ReplyCode.resourceLocked),
  );

/** Resolves to whether the lock is exclusive. */
async function acquire(pair: ConnectionPair, queue: string, action: string, deadline: number): Promise<boolean> {
  const lock = {
    name: browseLockOf(queue),
    durable: false,
    exclusive: true,
    autoDelete: false,
    arguments: { 'x-queue-type': 'classic' },
  };
  let mayDeclare = true;
  const tryOnce = async (): Promise<boolean> => {
    if (!mayDeclare) return (await onChannel(pair, (channel) => channel.checkQueue(queue))).consumers === 0;
    try {
      await onChannel(pair, (channel) => channel.declareQueue(lock));
      return true;
    } catch (error) {
      if (hasReplyCode(error, ReplyCode.resourceLocked)) return false;
      if (!hasReplyCode(error, ReplyCode.accessRefused)) throw error;
      mayDeclare = false;
      return tryOnce();
    }
  };
  let refusals = 0;
  while (!(await tryOnce())) {
    if (realNow() >= deadline) throw mayDeclare ? busy(queue, action, 'another process') : unlocked(queue, action);
    await pause(backoff(++refusals));
  }
  if (refusals > 0) await pause(BROWSING.takeoverPause);
  return mayDeclare;
}

const busy = (queue: string, action: string, holder: string): DeadLettersBusyError =>
  new DeadLettersBusyError(
    `Cannot ${action}: ${holder} is browsing or changing ${quote(queue)}, and did not finish within ` +
      `${formatDuration(BROWSING.lockWait)}. Nothing was changed. Try again later.`,
  );

export const unlocked = (queue: string, action: string): DeadLettersBusyError =>
  new DeadLettersBusyError(
    `Cannot ${action}: another consumer is reading ${quote(queue)}. Try again later, or give this user the right to ` +
      `configure ${quote(browseLockOf(queue))}, so that it can lock the queue.`,
  );
