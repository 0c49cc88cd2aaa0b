import type { TopologyError } from '../core/errors.js';
import { keyOf, type DeadEnd, type Step } from './steps.js';

/** How far one connection has come with the plan. */
export class Progress {
  /** The keys of the steps that are done. */
  readonly applied = new Set<string>();
  /** The keys of those that the broker turned down, which are tried again now and then. */
  readonly refused = new Set<string>();
  /** The bindings that a refusal has left leading nowhere, by their keys. */
  readonly deadEnds = new Map<string, DeadEnd>();
  /** The parts that the broker has yet to answer for. */
  readonly stalled = new Map<string, Promise<void>>();
  /** For the parts that may still be missing or unbound, the end of that doubt. */
  readonly doubts = new Map<string, Promise<void>>();

  succeeded(key: string): void {
    this.applied.add(key);
    this.refused.delete(key);
    for (const [route, { mendedBy }] of this.deadEnds) if (mendedBy === key) this.deadEnds.delete(route);
  }

  wasRefused(step: Step, refusal: TopologyError): void {
    this.refused.add(step.key);
    for (const deadEnd of step.deadEnds(refusal)) {
      this.deadEnds.set(keyOf(deadEnd.binding), deadEnd);
      this.applied.delete(deadEnd.mendedBy);
    }
  }

  /** The answer that the step must wait for, if any. */
  stallOf({ part, source = part }: Step): Promise<void> | undefined {
    return this.stalled.get(part) ?? this.stalled.get(source);
  }
}
