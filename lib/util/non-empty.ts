/** An array with at least one item. */
export type NonEmpty<T> = [T, ...T[]];

/**
 * Use it in place of an array literal for what is made for every message. V8 may allocate a literal in the old
 * generation, where it would keep the message alive until a full collection. It never does that with rest parameters.
 */
export const listOf = <T>(...items: NonEmpty<T>): NonEmpty<T> => items;
