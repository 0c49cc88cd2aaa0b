import { Injectable } from '@nestjs/common';
import { NonRetryableError } from 'nestjs-warren';

/** Stands in for a payment provider, whose test cards fail in set ways. Give a real one `orderId` as its idempotency key. */
@Injectable()
export class CardGateway {
  private readonly failedOnce = new Set<string>();

  async charge(orderId: string, card: string): Promise<void> {
    if (card === 'stolen') throw new NonRetryableError('The card is blocked');
    if (card === 'broken') throw new Error('The bank is down');
    if (card === 'flaky' && !this.failedOnce.delete(orderId)) {
      this.failedOnce.add(orderId);
      throw new Error('The bank timed out');
    }
  }
}
