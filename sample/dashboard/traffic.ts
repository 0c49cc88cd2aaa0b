import { RabbitClient } from 'nestjs-warren';
import { OrdersService } from '../orders/orders.service.js';
import type { Parcel } from './shipping.controller.js';

/** Stands in for the shop's customers. */
export class Traffic {
  private count = 0;

  constructor(
    private readonly orders: OrdersService,
    private readonly rabbit: RabbitClient,
  ) {}

  /** Places an order, pays for it and packs its parcel. Every so often, one of these is bound to fail. */
  async next(): Promise<void> {
    const count = ++this.count;
    const isEvery = (nth: number): boolean => count % nth === 0;
    const { id } = await this.orders.place('carrot', 1);
    await this.orders.pay(id, isEvery(41) ? 'stolen' : isEvery(23) ? 'broken' : isEvery(5) ? 'flaky' : 'good');

    const parcel: Parcel = {
      number: 48_000 + count,
      weight: isEvery(29) ? 31 + (count % 9) : 1 + (count % 12),
      carrier: isEvery(11) ? 'courier' : 'post',
      address: isEvery(37) ? undefined : { city: 'Leeds', postcode: `LS${1 + (count % 20)} 4AB` },
    };
    const headers = { tenant: isEvery(2) ? 'north' : 'south', order: id };
    await this.rabbit.publish('parcel.packed', parcel, { exchange: 'shop', headers });
  }
}
