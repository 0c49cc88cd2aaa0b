import type { Duration } from 'nestjs-warren';

/** The class is the injection token, and its fields hold the values for production. */
export class Settings {
  /** The waits between the attempts of one webhook. They add up to a little over three days. */
  backoff: Duration[] = ['1m', '1h', '1d', '2d'];
  /** How long a tenant must have had no new failure before its digest is sent. */
  digestAfter: Duration = '10m';
}
