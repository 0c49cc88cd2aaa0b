import type { RelayServices } from '../../delay/relay.js';
import type { Codecs } from '../../message/codecs.js';
import { deadLetterQueueOf } from '../../message/stored-format.js';
import { aBoolean, aFunction, aName, anInteger, listOf, oneOf, options, when } from '../../util/checks.js';
import { DEFAULTS } from '../../util/defaults.js';
import { TopologyError, UnroutableError } from '../../util/errors.js';
import { hideFields } from '../../util/hidden-fields.js';
import { DEAD_LETTERS } from '../../util/tuning/consuming.js';
import { Browser, type Letter, type Visitor } from './browser.js';
import { DeadLetterMessage } from './dead-letter-message.js';
import { causeOf, errorOf, Groups, type DeadLetterGroup } from './groups.js';
import type { Identity } from './identity.js';
import type { DeadLetterLocks } from './lock.js';
import { replayOf, withPayload } from './replay.js';

/** How far a call has come. */
export interface DeadLetterProgress {
  /** How many it has read. */
  seen: number;
  /** How many it has chosen and acted on. */
  chosen: number;
  /** How many the queue held at the start. */
  total: number;
}

/** Which dead letters to act on. A dead letter must meet every condition that is given. */
export interface DeadLetterSelection<T = unknown> {
  /** Only the dead letters with these ids. */
  ids?: readonly string[];
  /** Only one group of the summary, by its id. */
  group?: string;
  /** False leaves a message where it is. It is called in the order in which they died. */
  filter?(message: DeadLetterMessage<T>): boolean | Promise<boolean>;
  /** The most messages to act on, oldest first; all by default. */
  limit?: number;
  /** Counts the messages and changes nothing. */
  dryRun?: boolean;
  /** Called after each page that is read or acted on. */
  onProgress?(progress: DeadLetterProgress): void;
}

/** Which dead letters to replay, and how. */
export interface DeadLetterReplay<T = unknown> extends DeadLetterSelection<T> {
  /** Returns the payload to send in place of the dead letter's own. Its key, headers and message id stay. */
  transform?(message: DeadLetterMessage<T>): unknown;
}

/** The dead letters of a queue, by cause. */
export interface DeadLetterSummary {
  /** How many there are. */
  count: number;
  /** When they were read. */
  scannedAt: Date;
  /** The largest first. */
  groups: DeadLetterGroup[];
}

const SELECTION_CHECKS = {
  ids: listOf(aName),
  group: aName,
  filter: aFunction,
  limit: when((limit) => limit === Infinity, oneOf(Infinity), anInteger(0)),
  dryRun: aBoolean,
  onProgress: aFunction,
};
const checkSelection = options<DeadLetterSelection>(SELECTION_CHECKS);
const checkReplay = options<DeadLetterReplay>({ ...SELECTION_CHECKS, transform: aFunction });

/** The dead letters of one queue. Each call sees those that are there when it starts, in the order in which they died. */
export class DeadLetters<T = unknown> {
  private readonly services: RelayServices & { codecs: Codecs };
  private readonly locks: DeadLetterLocks;
  /** Absent for the shared parking queue, whose messages come from anywhere. */
  private readonly source?: string;
  /** The queue that holds them. */
  readonly queue: string;

  /** @internal */
  constructor(services: RelayServices & { codecs: Codecs }, locks: DeadLetterLocks, source: string, queue: string) {
    this.locks = locks;
    this.services = services;
    this.source = source === services.topology.names.parked ? undefined : source;
    this.queue = queue;
    hideFields(this, 'queue');
  }

  /** How many there are. */
  async count(): Promise<number> {
    const { locks, queue } = this;
    if (this.isShared) return (await this.summary()).count;
    return (
      locks.leaseOn(queue)?.count?.() ??
      locks.hold(queue, 'count dead letters', async ({ channel }) => (await channel.checkQueue(queue)).messages)
    );
  }

  /** The oldest ones, 10 by default. They stay where they are. */
  async peek(limit: number = DEAD_LETTERS.peekLimit): Promise<DeadLetterMessage<T>[]> {
    const found: DeadLetterMessage<T>[] = [];
    await this.each({ limit }, (letter) => found.push(letter));
    return found;
  }

  /** Counts them by cause. */
  async summary(selection: DeadLetterSelection<T> = {}): Promise<DeadLetterSummary> {
    checkSelection(selection, '');
    const groups = new Groups();
    let count = 0;
    const add = ({ deadLetter }: DeadLetterMessage<T>): void => {
      count++;
      groups.add(causeOf(deadLetter), errorOf(deadLetter), deadLetter?.time.getTime());
    };
    if (selection.filter || selection.limit !== undefined) await this.each(selection, add);
    else await this.scan(selection, add);
    return { count, scannedAt: this.now(), groups: groups.list() };
  }

  /** Sends them back to the queue that they left, with attempts reset. Resolves to how many. */
  replay(selection: DeadLetterReplay<T> = {}): Promise<number> {
    return this.replayEach(selection);
  }

  /** Deletes them for good. Resolves to how many. */
  purge(selection: DeadLetterSelection<T> = {}): Promise<number> {
    return this.purgeEach(selection);
  }

  /** @internal As `replay`, and tells of each one that has left the queue. */
  async replayEach(selection: DeadLetterReplay<T>, onRemoved?: (id: string) => void): Promise<number> {
    checkReplay(selection, '');
    if (selection.dryRun) return this.dryRun(selection);
    const { publisher, codecs } = this.services;
    let stranded = 0;
    let routeError: UnroutableError | TopologyError | undefined;
    const chosen = await this.select('replay', selection, async (letters) => {
      const copies = [];
      for (const letter of letters) {
        let copy = replayOf(letter.message, this.source, this.services);
        if (selection.transform) copy = withPayload(copy, await selection.transform(this.viewOf(letter)), codecs);
        copies.push({ ...letter, copy });
      }
      const sends = copies.map(async ({ message, identity, copy }) => {
        const isWanted = (): boolean => message.channel.isOpen;
        // The connection has ended, and the lock with it.
        if (!isWanted()) throw new Error('the channel closed');
        await publisher.send(copy, { mandatory: true, timeout: DEFAULTS.publishTimeout, isWanted });
        message.ack();
        if (isWanted()) onRemoved?.(identity.id);
      });
      for (const send of await Promise.allSettled(sends)) {
        if (send.status === 'fulfilled') continue;
        // One with nowhere to go must not keep the others back.
        if (!(send.reason instanceof UnroutableError || send.reason instanceof TopologyError)) throw send.reason;
        stranded++;
        routeError ??= send.reason;
      }
    });
    if (!routeError) return chosen;
    routeError.message = `${chosen - stranded} were replayed, and ${stranded} stay where they are. ${routeError.message}`;
    throw routeError;
  }

  /** @internal As `purge`, and tells of each one that has left the queue, unless the broker purges all at once. */
  async purgeEach(selection: DeadLetterSelection<T>, onRemoved?: (id: string) => void): Promise<number> {
    checkSelection(selection, '');
    if (selection.dryRun) return this.dryRun(selection);
    if (this.choosesAll(selection) && (selection.limit ?? Infinity) === Infinity)
      return this.locks.hold(this.queue, 'purge dead letters', async ({ channel }) => {
        await this.services.topology.refuseStream(this.queue, 'purge dead letters');
        return channel.purgeQueue(this.queue);
      });
    return this.select('purge', selection, (letters) => {
      for (const { message, identity } of letters) {
        message.ack();
        if (message.channel.isOpen) onRemoved?.(identity.id);
      }
    });
  }

  /** @internal Shows each chosen one to `see`, oldest first. Resolves to how many. */
  async each(selection: DeadLetterSelection<T>, see: (letter: DeadLetterMessage<T>) => void): Promise<number> {
    checkSelection(selection, '');
    return this.select('read', selection, (letters) => letters.forEach((letter) => see(this.viewOf(letter))));
  }

  /** @internal As `each`, but in the queue's order and so in one pass. It ignores `filter` and `limit`. */
  async scan(
    selection: DeadLetterSelection<T>,
    see: (letter: DeadLetterMessage<T>, identity: Identity, total: number) => void,
  ): Promise<number> {
    const matches = this.matcherOf(selection);
    let chosen = 0;
    await this.browse('read', {
      wants: (letter, total) => {
        if (!matches(letter)) return false;
        chosen++;
        see(this.viewOf(letter), letter.identity, total);
        return false;
      },
      report: (seen, total) => selection.onProgress?.({ seen, chosen, total }),
    });
    return chosen;
  }

  /** @internal On the broker's clock. */
  now(): Date {
    return new Date(this.services.connector.clock.now());
  }

  /** A queue that is named for no source may hold other sources' messages. */
  private get isShared(): boolean {
    return this.source !== undefined && this.queue !== deadLetterQueueOf(this.source);
  }

  private choosesAll({ ids, group, filter }: DeadLetterSelection<T>): boolean {
    return !this.isShared && !ids && group === undefined && !filter;
  }

  private viewOf({ message, identity }: Letter): DeadLetterMessage<T> {
    return new DeadLetterMessage<T>(message, identity.id, this.services.codecs);
  }

  private matcherOf({ ids, group }: DeadLetterSelection<T>): (letter: Letter) => boolean {
    const { isShared } = this;
    const sources = [this.source, this.services.topology.planned.queue(this.source ?? '')?.replaces];
    const idSet = ids && new Set(ids);
    return ({ message, identity }) =>
      (!idSet || idSet.has(identity.id)) &&
      (!isShared || sources.includes(message.death?.queue ?? '')) &&
      (group === undefined || causeOf(message.death).id === group);
  }

  private async dryRun(selection: DeadLetterSelection<T>): Promise<number> {
    if (selection.filter || selection.limit !== undefined) return this.select('read', selection, () => undefined);
    return this.scan(selection, () => undefined);
  }

  /** Hands the chosen ones to `act`, some at a time and oldest first. Resolves to how many. */
  private async select(
    verb: 'read' | 'replay' | 'purge',
    selection: DeadLetterSelection<T>,
    act: (letters: Letter[]) => void | Promise<void>,
  ): Promise<number> {
    const { limit = Infinity } = selection;
    let chosen = 0;
    if (limit === 0 || selection.ids?.length === 0) return chosen;
    await this.browse(verb, {
      wants: this.matcherOf(selection),
      removes: verb !== 'read',
      oldest: verb === 'read' && this.choosesAll(selection) ? limit : undefined,
      visit: async (letters) => {
        const choices: Letter[] = [];
        for (const letter of letters) {
          if (chosen + choices.length >= limit || !letter.message.channel.isOpen) break;
          if (!selection.filter || (await selection.filter(this.viewOf(letter)))) choices.push(letter);
        }
        await act(choices);
        return (chosen += choices.length) < limit;
      },
      report: (seen, total) => selection.onProgress?.({ seen, chosen, total }),
    });
    return chosen;
  }

  private browse(verb: string, visitor: Visitor): Promise<void> {
    const { services, queue } = this;
    const action = `${verb} dead letters`;
    return this.locks.hold(queue, action, async (lease) => {
      await services.topology.refuseStream(queue, action);
      return new Browser(services, lease, queue, action, visitor).run();
    });
  }
}
