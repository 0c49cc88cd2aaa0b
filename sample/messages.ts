// What the services say to each other. On the wire each of these is plain JSON.

/** The `stock.reserve` request, and the `order.created` event. */
export interface OrderLine {
  orderId: string;
  sku: string;
  quantity: number;
}

/** The reply to `stock.reserve`. */
export interface Reservation {
  reserved: boolean;
}

/** The `order.overdue` and `order.expired` events. */
export interface OrderEvent {
  orderId: string;
}

/** The `payment.requested` event. */
export interface PaymentRequest {
  orderId: string;
  card: string;
}

/** The `payment.succeeded` event. */
export interface Payment {
  orderId: string;
  attempts: number;
}
