/** A clock for unit tests, which moves only when it is told to. */
export function manualClock() {
  let now = 0;
  let timers: { at: number; fire(): void }[] = [];
  return {
    now: () => now,
    after: (delay: number) => now + delay,
    defer: (task: () => void) => void setImmediate(task),
    setTimer(delay: number, fire: () => void) {
      const timer = { at: now + delay, fire };
      timers.push(timer);
      return { cancel: () => void (timers = timers.filter((each) => each !== timer)) };
    },
    pass(time: number) {
      now += time;
      const due = timers.filter(({ at }) => at <= now);
      timers = timers.filter(({ at }) => at > now);
      for (const timer of due) timer.fire();
    },
  };
}

/** Lets promises that are ready run. */
export const nextTurn = () => new Promise((resolve) => setImmediate(resolve));
