import type { BrokerChannel } from '../broker/port.js';
import type { ConnectionPair } from '../connection/connection-pair.js';
import { MessageView } from '../consuming/context.js';
import { queueAddress } from '../forwarding/republisher.js';
import type { ReceivedMessage } from '../receiving/received-message.js';
import { aBoolean, aFunction, anInteger, isRecord, oneOf, options, when } from '../util/checks.js';
import type { Codecs } from '../message/codecs.js';
import { DEAD_LETTERS, DEFAULTS } from '../util/defaults.js';
import { TopologyError, UnroutableError } from '../util/errors.js';
import { hideFields } from '../util/hidden-fields.js';
import { asTexts, omitHeaders } from '../message/headers.js';
import type { WireMessage } from '../message/message.js';
import { deadLetterQueueOf, Header, isDeadHeader, isWayStation } from '../message/stored-format.js';
import { asTtl, unwrap, wrap } from '../delay/delayed.js';
import type { RelayServices } from '../delay/relay.js';
import { Rotation } from './rotation.js';
import { scan } from './scan.js';
import type { Turns } from './turns.js';

/** A message in a dead-letter queue. */
export class DeadLetterMessage<T = unknown> extends MessageView {
  private readonly decode: () => unknown;
  private decoded?: { payload: unknown };

  /** @internal */
  constructor(message: ReceivedMessage, codecs: Codecs) {
    super(message);
    this.decode = () => codecs.decodeOrBytes(message.delivery);
    hideFields(this);
  }

  /** The decoded body, or its bytes if it cannot be decoded. */
  get payload(): T {
    return (this.decoded ??= { payload: this.decode() }).payload as T;
  }
}

/** Which dead letters to act on. */
export interface DeadLetterSelection<T = unknown> {
  /** The most messages to act on; all by default. */
  limit?: number;
  /** False leaves a message where it is. */
  filter?(message: DeadLetterMessage<T>): boolean | Promise<boolean>;
  /** Counts the messages and changes nothing. */
  dryRun?: boolean;
  /** Called after each page, with the messages looked at, those chosen, and those that the queue held at the start. */
  onProgress?(progress: { seen: number; chosen: number; total: number }): void;
}

const checkSelection = options<DeadLetterSelection>({
  limit: when((limit) => limit === Infinity, oneOf(Infinity), anInteger(0)),
  filter: aFunction,
  dryRun: aBoolean,
  onProgress: aFunction,
});

/** The dead letters of one queue. Each call sees those that are there when it starts. */
export class DeadLetters<T = unknown> {
  private readonly services: RelayServices & { codecs: Codecs };
  private readonly turns: Turns;
  /** Absent for the shared parking queue, whose messages come from anywhere. */
  private readonly source?: string;
  /** The queue that holds them. */
  readonly queue: string;

  /** @internal */
  constructor(services: RelayServices & { codecs: Codecs }, turns: Turns, source: string, queue: string) {
    this.turns = turns;
    this.services = services;
    this.source = source === services.topology.names.parked ? undefined : source;
    this.queue = queue;
    hideFields(this, 'queue');
  }

  /** How many there are. */
  async count(): Promise<number> {
    if (this.isShared) return this.visit('read', { dryRun: true });
    return (
      await this.services.connector.withChannel('count dead letters', (channel) => channel.checkQueue(this.queue))
    ).messages;
  }

  /** The oldest ones, 10 by default. They stay where they are. */
  async peek(limit: number = DEAD_LETTERS.peek): Promise<DeadLetterMessage<T>[]> {
    const found: DeadLetterMessage<T>[] = [];
    await this.visit('read', { limit, dryRun: true, filter: (letter) => found.push(letter) > 0 });
    return found;
  }

  /** Sends them back to the queue that they left, with attempts reset. Resolves to how many. */
  replay(selection: DeadLetterSelection<T> = {}): Promise<number> {
    return this.visit('replay', selection, async (message) => {
      const terms = { mandatory: true, timeout: DEFAULTS.publishTimeout, isWanted: () => message.channel.isOpen };
      await this.services.publisher.send(this.replayOf(message), terms);
      message.ack();
    });
  }

  /** Deletes them for good. Resolves to how many. */
  purge(selection: DeadLetterSelection<T> = {}): Promise<number> {
    const isPartial =
      this.isShared || Object.entries(selection).some(([name, value]) => name !== 'onProgress' && value !== undefined);
    if (isPartial) return this.visit('purge', selection, (message) => Promise.resolve(message.ack()));
    // The broker does not purge what a look holds.
    return this.turns.take(this.queue, () =>
      this.services.connector.withChannel('purge dead letters', (channel) => channel.purgeQueue(this.queue)),
    );
  }

  /** A queue that is named for no source may hold other sources' messages. */
  private get isShared(): boolean {
    return this.source !== undefined && this.queue !== deadLetterQueueOf(this.source);
  }

  private replayOf(message: ReceivedMessage): WireMessage {
    const { republisher, topology } = this.services;
    const { death, wireHeaders } = message;
    const { exchange, routingKey } = death ?? message;
    const queue = this.source ?? death?.queue ?? '';
    // The broker took it out of the due queue, perhaps before its time.
    const delayed = queue === topology.names.dueQueue && unwrap(message);
    if (delayed) {
      const waiting = wrap(delayed, queue);
      republisher.makePublishable(waiting.properties);
      return waiting;
    }
    if (isWayStation(queue)) {
      const keys = { CC: message.cc, BCC: asTexts(wireHeaders[Header.bcc]) };
      const asProperties = { [Header.cc]: undefined, [Header.expiration]: undefined };
      const due = republisher.copy(message, { exchange, routingKey }, { ...keys, ...asProperties });
      due.properties.expiration = asTtl(message.expiration);
      return due;
    }
    // One that a dead-letter handler failed on goes back with its first record.
    const earlier = wireHeaders[Header.deadBefore];
    const record = omitHeaders(isRecord(earlier) ? earlier : {}, (name) => !isDeadHeader(name));
    const origin = { [Header.attempt]: 1, [Header.exchange]: exchange, [Header.routingKey]: routingKey };
    return republisher.copy(message, queueAddress(queue), { ...record, ...(death && origin) });
  }

  private async visit(
    verb: string,
    selection: DeadLetterSelection<T>,
    act?: (message: ReceivedMessage) => Promise<void>,
  ): Promise<number> {
    checkSelection(selection, '');
    const { connector, codecs } = this.services;
    const { limit = Infinity, dryRun } = selection;
    const action = `${dryRun ? 'read' : verb} dead letters`;
    let seen = 0;
    let chosen = 0;
    let stranded = 0;
    let obstacle: UnroutableError | TopologyError | undefined;
    /** It ends the choosing at once, but the scan only when every letter is safely back. */
    let failure: { error: unknown } | undefined;
    const sources = [this.source, this.services.topology.planned.queue(this.source ?? '')?.replaces];
    const isChosen = async (message: ReceivedMessage): Promise<boolean> =>
      (!this.isShared || sources.includes(message.death?.queue ?? '')) &&
      (!selection.filter || selection.filter(new DeadLetterMessage<T>(message, codecs)));
    const actOn = async (message: ReceivedMessage): Promise<void> => {
      try {
        await act?.(message);
      } catch (error) {
        // One with nowhere to go must not keep the others back.
        if (!(error instanceof UnroutableError || error instanceof TopologyError)) return void (failure ??= { error });
        stranded++;
        obstacle ??= error;
      }
    };
    const unlessFailed = async (step: () => unknown): Promise<void> => {
      try {
        if (!failure) await step();
      } catch (error) {
        failure = { error };
      }
    };

    const look = async (channel: BrokerChannel, pair: ConnectionPair): Promise<void> => {
      const rotation = new Rotation(this.services, pair, this.queue);
      const leavesNone = verb === 'purge' && !dryRun && !selection.filter && !this.isShared;
      if (limit === 0 || (await channel.checkQueue(this.queue)).messages === 0) return;
      if (!leavesNone) await rotation.prepare(action);

      const visit = async (page: ReceivedMessage[], total: number): Promise<number> => {
        await unlessFailed(async () => {
          const choices: ReceivedMessage[] = [];
          for (const message of page) {
            if (chosen + choices.length < limit && !rotation.isOwnCopy(message) && (await isChosen(message)))
              choices.push(message);
          }
          chosen += choices.length;
          if (!dryRun) await Promise.all(choices.map(actOn));
        });
        await rotation.putBack(page.filter(({ outcome }) => outcome === undefined));
        seen += page.filter((message) => !rotation.hasOvertaken(message)).length;
        await unlessFailed(() => selection.onProgress?.({ seen, chosen, total }));
        return seen;
      };
      const wanted = (): number => (rotation.hasBegun ? Infinity : failure ? 0 : limit - chosen);
      await scan(channel, connector.clock, this.queue, wanted, visit, (takeMore) => rotation.finish(takeMore));
      if (failure) throw failure.error;
    };
    await this.turns.take(this.queue, () => connector.withChannel(action, look));
    if (!obstacle) return chosen;
    obstacle.message = `${chosen - stranded} were replayed, and ${stranded} stay where they are. ${obstacle.message}`;
    throw obstacle;
  }
}
