import { Logger } from '@nestjs/common';
import type { Broker } from '../broker/port.js';
import type { Invoke } from '../consuming/pipeline/job.js';
import { observePromise } from '../consuming/pipeline/observe-result.js';
import type { RpcContract } from '../contracts/contract.js';
import type { Codec } from '../message/codecs.js';
import type { WireMessage } from '../message/message.js';
import { disclose } from '../nest/invocation/error-rules.js';
import { Runtime } from '../runtime/runtime.js';
import { messageOf, quote } from '../util/errors.js';
import { ignore } from '../util/waiting.js';

const logger = new Logger('MemoryBroker');

export interface StandInSettings {
  exchange: string;
  routingKey: string;
  contract?: RpcContract;
  codecs?: readonly Codec[];
  answer(payload: unknown, request: WireMessage): unknown;
}

/** Serves one key with the library's own server and no Nest application, so its errors and streams are the real ones. */
async function serve(broker: Broker, settings: StandInSettings): Promise<Runtime> {
  const { exchange, routingKey, contract, codecs, answer } = settings;
  const problemsOnly = { log: ignore, warn: logger.warn.bind(logger), error: logger.error.bind(logger) };
  // A test that ends must not wait for an answer that never comes.
  const runtime = new Runtime({ codecs, drainTimeout: 0 }, broker, problemsOnly, () =>
    Promise.resolve({ delayedPublishes: [], handlers: [] }),
  );
  const invoke: Invoke = (payload, _context, job) =>
    void observePromise(Promise.resolve(answer(payload, job.first.delivery)), job);
  const options = exchange === '' ? { queue: routingKey } : { queue: routingKey, exchange, routingKey };
  const spec = { name: `reply(${quote(routingKey)})`, kind: 'requests', options, contract, invoke, disclose } as const;
  const queues = runtime.consumers.add([runtime.contracts.addHandler(spec)]);
  // It does not boot any further, since it would then relay other applications' delays.
  await runtime.start();
  await runtime.consumers.start(queues, true).catch(async (error: unknown) => {
    await runtime.close();
    throw error;
  });
  return runtime;
}

/**
 * The stub RPC handlers of one broker. They are connected only while an application is, so a test process can exit
 * without stopping them.
 */
export class StandIns {
  private readonly wanted = new Map<string, StandInSettings>();
  private readonly running = new Map<StandInSettings, Runtime>();
  private applications = 0;
  private lastStep: Promise<unknown> = Promise.resolve();

  /** `broker` must not count what connects through it as an application. */
  constructor(private readonly broker: Broker) {}

  /** Takes over from any earlier one on its route. Resolves to a function that stops it. */
  async add(settings: StandInSettings): Promise<() => Promise<void>> {
    const route = JSON.stringify([settings.exchange, settings.routingKey]);
    await this.serialize(async () => {
      // Even with no application, so that its queue is there for the first request.
      this.running.set(settings, await serve(this.broker, settings));
      this.wanted.set(route, settings);
    });
    return () => this.serialize(() => this.wanted.get(route) === settings && this.wanted.delete(route));
  }

  /** An application has come or gone. A stand-in that cannot start again leaves its callers to time out. */
  countApplication(change: 1 | -1): void {
    this.applications += change;
    if (this.wanted.size > 0) this.serialize(ignore).catch((error: unknown) => logger.error(messageOf(error)));
  }

  private serialize(change: () => unknown): Promise<void> {
    const unwatch = this.broker.watch(() => [{ description: 'starting or stopping a reply', kind: 'recovering' }]);
    const step = this.lastStep
      .then(change)
      .then(() => this.reconcile())
      .finally(unwatch);
    this.lastStep = step.catch(ignore);
    return step;
  }

  private async reconcile(): Promise<void> {
    const due = new Set(this.applications > 0 ? this.wanted.values() : []);
    for (const [settings, runtime] of this.running) {
      if (due.delete(settings)) continue;
      this.running.delete(settings);
      await runtime.close();
    }
    for (const settings of due) this.running.set(settings, await serve(this.broker, settings));
  }
}
