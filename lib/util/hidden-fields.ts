// Tracing tools put providers behind a Proxy, through which `#private` members cannot be read. So classes use
// TypeScript's `private`, and hide those fields from logs and JSON, because they lead to passwords and payloads.

/** Hides every field except those named, even from `showHidden`. Call it last in the constructor. */
export function hideFields<T extends object>(owner: T, ...visible: (keyof T)[]): void {
  for (const name of Object.keys(owner) as (keyof T)[]) {
    if (visible.includes(name)) continue;
    let value = owner[name];
    Object.defineProperty(owner, name, {
      enumerable: false,
      get: () => value,
      set: (next: T[keyof T]) => (value = next),
    });
  }
}

/** Adds one non-enumerable field. It is faster than `hideFields`, for objects that are made for each message. */
export function addHiddenField(owner: object, name: string, value: unknown): void {
  // A Proxy may not substitute the value of a read-only field.
  Object.defineProperty(owner, name, { value, writable: true });
}
