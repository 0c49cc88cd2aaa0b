import { hasReplyCode, ReplyCode } from '../broker/broker-error.js';
import type { BindingDefinition } from '../broker/port.js';
import type { TopologyError } from '../core/errors.js';
import { endOf } from './reach.js';
import { keyOf, type Step } from './steps.js';

const stateAfter = (refusal?: TopologyError): 'present' | 'absent' | 'refused' =>
  !refusal ? 'present' : hasReplyCode(refusal.cause, ReplyCode.notFound) ? 'absent' : 'refused';

/** How far one connection has come with the plan. */
export class Progress {
  /** The parts that the broker has yet to answer for. */
  readonly stalled = new Map<string, Promise<void>>();
  /** For the parts that may still be missing or unbound, the end of that doubt. */
  readonly doubts = new Map<string, Promise<void>>();
  /** The keys of the steps that have had their answer, and need not run again for now. */
  private readonly answered = new Set<string>();
  /** The steps that the broker last turned down, by key. */
  private readonly refused = new Map<string, { step: Step; refusal: TopologyError }>();
  /** The keys of the bindings that have not been made since something happened to one of their ends. */
  private readonly unbound = new Map<string, TopologyError>();

  get mayHaveDeadEnds(): boolean {
    return this.refused.size > 0 || this.unbound.size > 0;
  }

  isDue(step: Step): boolean {
    return !this.answered.has(step.key) && !this.stallOf(step);
  }

  isRefused({ key }: Step): boolean {
    return this.refused.has(key);
  }

  /** The answer that the step must wait for, if any. */
  stallOf({ part, source = part }: Step): Promise<void> | undefined {
    return this.stalled.get(part) ?? this.stalled.get(source);
  }

  /** Why the binding may lead nowhere. One to a queue that merely differs from the plan still works. */
  deadEndOf(binding: BindingDefinition): TopologyError | undefined {
    const [key, end] = [keyOf(binding), endOf(binding)];
    const refused = [...this.refused.values()].find(({ step, refusal }) =>
      step.source === undefined ? step.part === end && stateAfter(refusal) === 'absent' : step.key === key,
    );
    return refused?.refusal ?? this.unbound.get(key);
  }

  record(step: Step, refusal?: TopologyError): void {
    const earlier = this.refused.get(step.key)?.refusal;
    this.answered.add(step.key);
    this.unbound.delete(step.key);
    if (refusal) this.refused.set(step.key, { step, refusal });
    else this.refused.delete(step.key);

    // Another kind of answer may mean that it was deleted meanwhile, and its bindings with it.
    if (stateAfter(refusal) === stateAfter(earlier)) return;
    for (const key of step.bindingKeys()) {
      this.answered.delete(key);
      this.unbound.set(key, (refusal ?? earlier)!);
    }
  }

  repeatRefused(): void {
    for (const key of this.refused.keys()) this.answered.delete(key);
  }

  repeatAll(): void {
    this.answered.clear();
  }

  keepOnly(kept: ReadonlySet<string>): void {
    for (const known of [this.answered, this.refused, this.unbound])
      for (const key of known.keys()) if (!kept.has(key)) known.delete(key);
  }
}
