import { inspect } from 'node:util';
import { BrokerError, hasReplyCode, ReplyCode } from '../../broker/broker-error.js';
import type { BindingDefinition, BrokerChannel, BrokerConnection } from '../../broker/port.js';
import { printable, quote, TopologyError } from '../../util/errors.js';
import { ignore } from '../../util/waiting.js';
import { omitHeaders } from '../../message/headers.js';
import { adopt, mismatchIn, type Mismatch } from './mismatch.js';
import { partitionCountIn } from '../plan/partitions.js';
import { DELAYED_EXCHANGE, DELAYED_TYPE, isPluginType, wouldMisread } from '../plan/plan-exchange.js';
import {
  isBuiltInExchange,
  isGroupQueue,
  isQueue,
  isStream,
  type PlannedExchange,
  type QueueOrExchange,
} from '../plan/topology.js';

/** `declare` creates what is missing; `verify` checks and creates nothing; `none` does neither. */
export type TopologyMode = 'declare' | 'verify' | 'none';

/** An upper bound for the loop in `reconcile`. No queue has this many arguments. */
const MAX_DIFFERENCES = 24;

const describe = (item: QueueOrExchange): string => `${isQueue(item) ? 'Queue' : 'Exchange'} ${quote(item.name)}`;
const show = (value: unknown): string => (value === undefined ? 'none' : inspect(value));

/** Keys would move to other partitions, where they could overtake their own earlier messages. */
export function partitionCountError(
  queue: string,
  existing: number | undefined,
  wanted: number | undefined,
): TopologyError {
  return new TopologyError(
    `Queue ${quote(queue)} exists with ${existing ?? 'no'} partitions, but the options ask for ${wanted ?? 'none'}. ` +
      `Change the options to match, or use a new name with replaces: ${quote(queue)}, which keeps each key's order.`,
  );
}

function mismatchError(item: QueueOrExchange, { argument, wanted, current }: Mismatch, cause: unknown): TopologyError {
  if (isQueue(item) && item.partitions) {
    const count = current === 'unknown' ? undefined : partitionCountIn(current.value);
    // A queue without partitions differs in one of these.
    if (argument === 'x-delivery-limit' || argument === 'x-single-active-consumer' || argument === 'x-queue-type')
      return partitionCountError(item.name, count, item.partitions);
  }
  if (isQueue(item) && isGroupQueue(item))
    return new TopologyError(
      `The group ${quote(item.name)} needs a queue of its own name, and another queue has that name. Rename the group.`,
      { cause },
    );
  const existing = current === 'unknown' ? 'another value' : show(current.value);
  return new TopologyError(
    `${describe(item)} exists with ${argument} = ${existing}, but the options ask for ${show(wanted)}. ` +
      `Change the options to match, or use a new name${isQueue(item) && !isStream(item) ? ' with replaces' : ''}; RabbitMQ cannot change it in place, and nothing was deleted.`,
    { cause },
  );
}

const NEEDS_RIGHTS = "Grant the user that permission. An application that may not configure needs topology: 'verify'.";

/** What to do about a classic queue that exists, and cannot be reached. */
export const OUTAGE_ADVICE =
  "A classic queue lives on one node. Start that node again, or move to a quorum queue with { name: <a new name>, type: 'quorum', replaces }. It is tried again meanwhile.";

/** Whether the broker said that a queue exists but is out of service, which no change of options would mend. */
export const isOutage = (error: unknown): boolean =>
  hasReplyCode(error, ReplyCode.notFound) &&
  /(is down or inaccessible|stopped by supervisor|failed to restart|due to timeout)$/.test(error.message);

/** A queue whose node is down gets the same reply code, and is not missing. */
export const isMissing = (error: unknown): boolean => hasReplyCode(error, ReplyCode.notFound) && !isOutage(error);

/** The broker's refusal as a `TopologyError`; any other error as it is. */
export function refusal(subject: string, error: unknown, remedy = NEEDS_RIGHTS): unknown {
  if (!(error instanceof BrokerError)) return error;
  const advice = hasReplyCode(error, ReplyCode.accessRefused)
    ? ` ${remedy}`
    : isOutage(error)
      ? ` ${OUTAGE_ADVICE}`
      : '';
  return new TopologyError(`${subject}: ${printable(error.message)}.${advice}`, { cause: error });
}

/** Declares or verifies one thing at a time, on a channel that it replaces after each refusal. */
export class Declarer {
  private channel?: BrokerChannel;

  constructor(private readonly connection: BrokerConnection) {}

  /** Resolves to what exists, as far as it is known: the same object if that is what was planned. */
  async ensure<Planned extends QueueOrExchange>(item: Planned, mode: TopologyMode): Promise<Planned> {
    if (mode === 'none') return item;
    try {
      const builtIn = !isQueue(item) && isBuiltInExchange(item.name);
      if (mode === 'verify' || builtIn) await this.mustExist(item);
      return builtIn ? item : await this.reconcile(item);
    } catch (error) {
      if (!hasReplyCode(error, ReplyCode.accessRefused)) throw refusal(`${describe(item)} cannot be declared`, error);
      // Without the configure permission, we can only check that it exists.
      if (mode === 'verify' || (item.stated.length === 0 && (await this.exists(item)))) return item;
      throw refusal(`${describe(item)} may not be declared`, error);
    }
  }

  /**
   * Lists the differences between the broker and `items`. An item that the user has no permission to check is listed
   * too.
   */
  async audit(items: readonly QueueOrExchange[]): Promise<TopologyError[]> {
    const problems: TopologyError[] = [];
    for (const item of items) {
      try {
        await this.mustExist(item).catch((error: unknown) => {
          throw refusal(`${describe(item)} cannot be checked`, error, 'Check as a user who has that permission.');
        });
        await this.ensure(item, 'verify');
      } catch (error) {
        if (!(error instanceof TopologyError)) throw error;
        problems.push(error);
      }
    }
    return problems;
  }

  /** `found` is the source exchange, where it differs from the plan. */
  async bind(binding: BindingDefinition, found?: PlannedExchange): Promise<void> {
    if (found && wouldMisread(found.type, binding)) {
      throw new TopologyError(
        `${describe(found)} exists with type ${show(found.type)}, which would misread the binding of ${quote(binding.destination)}. ` +
          `State { name, type: ${show(found.type)} }, and bind in a way that suits that type.`,
      );
    }
    try {
      await (await this.open()).bind(binding);
    } catch (error) {
      throw refusal(`${quote(binding.destination)} cannot be bound to exchange ${quote(binding.source)}`, error);
    }
  }

  /** Also false if the user has no permission to check. */
  exists(item: QueueOrExchange): Promise<boolean> {
    return this.mustExist(item).then(
      () => true,
      (error: unknown) => {
        if (error instanceof TopologyError || error instanceof BrokerError) return false;
        throw error;
      },
    );
  }

  /** True only if the broker says that it does not exist. */
  isGone(item: QueueOrExchange): Promise<boolean> {
    return this.mustExist(item).then(
      () => false,
      (error: unknown) => error instanceof TopologyError,
    );
  }

  /**
   * Needs only the right to read. Every queue refuses this consumer, so it takes nothing: a stream because it has no
   * prefetch, and the others for its argument. Undefined if the broker does not say.
   */
  async isStream(name: string): Promise<boolean | undefined> {
    try {
      await (await this.open()).consume(name, { arguments: { 'x-stream-offset': 'next' } }, ignore);
      return undefined;
    } catch (error) {
      if (!(error instanceof BrokerError)) throw error;
      return hasReplyCode(error, ReplyCode.preconditionFailed)
        ? error.message.includes('prefetch count is not set')
        : undefined;
    }
  }

  async close(): Promise<void> {
    await this.channel?.close();
  }

  /**
   * Declares the item. If it already exists and differs only in options that the application did not set, the existing
   * settings are adopted.
   */
  private async reconcile<Planned extends QueueOrExchange>(planned: Planned): Promise<Planned> {
    let item = planned;
    let isStripped = false;
    for (let differences = 0; ; differences++) {
      try {
        const channel = await this.open();
        await (isQueue(item) ? channel.declareQueue(item) : channel.declareExchange(item));
        return item;
      } catch (error) {
        const mismatch = mismatchIn(error, item);
        if (!mismatch) throw error;
        const { argument, current } = mismatch;
        const isStuck = current === 'unknown' || differences === MAX_DIFFERENCES;
        if (planned.stated.includes(argument) || (isStuck && planned.stated.length > 0))
          throw mismatchError(item, mismatch, error);
        // A queue that differs only in its delivery limit is as a rule one that an earlier release made.
        if (!isStripped && argument !== 'x-delivery-limit') {
          isStripped = true;
          // Our defaults may not suit the type of queue that exists.
          item = {
            ...item,
            arguments: omitHeaders(item.arguments, (name) => name !== 'x-queue-type' && !planned.stated.includes(name)),
          };
        }
        if (isStuck) return item;
        item = adopt(item, argument, current.value);
        // A plugin's exchange may need arguments of its own, which the broker does not tell.
        if (!isQueue(item) && argument === 'type' && isPluginType(item.type)) {
          const routes = item.type === DELAYED_EXCHANGE ? { [DELAYED_TYPE]: (planned as PlannedExchange).type } : {};
          item = { ...item, arguments: { ...routes, ...item.arguments } };
          if (planned.stated.length === 0) return item;
        }
      }
    }
  }

  private async mustExist(item: QueueOrExchange): Promise<void> {
    try {
      const channel = await this.open();
      await (isQueue(item) ? channel.checkQueue(item.name) : channel.checkExchange(item.name));
    } catch (cause) {
      if (!isMissing(cause)) throw cause;
      throw new TopologyError(
        `${describe(item)} does not exist. Create it, for example from "warren topology --format definitions", or set topology: 'declare'.`,
        { cause },
      );
    }
  }

  private async open(): Promise<BrokerChannel> {
    if (!this.channel?.isOpen) this.channel = await this.connection.openChannel();
    return this.channel;
  }
}
