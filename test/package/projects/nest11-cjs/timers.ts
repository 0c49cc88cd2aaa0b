export const timers = jest;
