/** One message on its way out of a queue or a table, which keeps the original until the copy is safe. */
export interface Transfer {
  /** False once the original is no longer this process's to move. */
  isWanted: () => boolean;
  /** Resolves when the broker has confirmed the copy. */
  send(): Promise<void>;
  /** Removes the original. */
  acknowledge(): void;
  recover: Recovery;
}

/** Resolves to true when it is time for another try, and to false to give up. `failures` counts from 0. */
export type Recovery = (error: unknown, failures: number) => Promise<boolean>;

/** Sends a copy until the broker confirms it, and only then removes the original. Resolves to whether it did. */
export async function forward(transfer: Transfer): Promise<boolean> {
  for (let failures = 0; transfer.isWanted(); failures++) {
    try {
      await transfer.send();
      transfer.acknowledge();
      return true;
    } catch (error) {
      if (!transfer.isWanted() || !(await transfer.recover(error, failures))) break;
    }
  }
  return false;
}
