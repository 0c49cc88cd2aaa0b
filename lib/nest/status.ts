import { Observable } from 'rxjs';
import type { RabbitStatus } from '../connection/link-events.js';
import type { Link } from '../connection/link.js';

/** The current status at once, then each change. Completes when the application has closed. */
export function statusOf(link: Link): Observable<RabbitStatus> {
  return new Observable((subscriber) => {
    const report = (status: RabbitStatus): void => {
      subscriber.next(status);
      if (status === 'closed') subscriber.complete();
    };
    report(link.status);
    return link.events.on('status', report);
  });
}
