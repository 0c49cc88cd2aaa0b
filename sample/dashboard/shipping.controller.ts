import { setTimeout as sleep } from 'node:timers/promises';
import { Controller } from '@nestjs/common';
import { Payload } from '@nestjs/microservices';
import { DeadLetter, NonRetryableError, QueueConsumer } from 'nestjs-warren';

export interface Parcel {
  number: number;
  weight: number;
  carrier: 'post' | 'courier';
  address?: { city: string; postcode: string };
}

class CarrierError extends Error {
  override readonly name = 'CarrierError';
}

/** A slow service with several ways to fail, so that the dashboard has a backlog and some causes to show. */
@Controller()
export class ShippingController {
  @QueueConsumer({ queue: 'shipping', exchange: 'shop', routingKey: 'parcel.packed', concurrency: 2, prefetch: 2 })
  @DeadLetter({ retry: ['500ms'] })
  async printLabel(@Payload() { number, weight, carrier, address }: Parcel): Promise<void> {
    if (!address) throw new NonRetryableError(`Parcel ${number} has no address`);
    if (weight > 30) throw new NonRetryableError(`Parcel ${number} weighs ${weight} kg, and the limit is 30 kg`);
    if (carrier === 'courier') throw new CarrierError(`POST https://courier.example/labels/${number} answered 503`);
    await sleep(170);
  }
}
