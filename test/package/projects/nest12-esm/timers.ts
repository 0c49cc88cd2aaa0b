import { vi } from 'vitest';

export const timers = vi;
