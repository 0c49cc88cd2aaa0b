/** Compares RabbitMQ's versions by their numbers, so that 3.10 comes after 3.9. */
export const isAtLeast = (version: string, least: string): boolean =>
  version.localeCompare(least, 'en', { numeric: true }) >= 0;
