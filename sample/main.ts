// Starts one service and leaves it running.
import { Logger } from '@nestjs/common';
import { startInventory, startOrders, startPayments } from './services.js';

const services = new Map(
  Object.entries({
    orders: () => startOrders(Number(process.env.PORT ?? 3000)),
    payments: startPayments,
    inventory: startInventory,
  }),
);

const name = process.argv[2] ?? '';
const start = services.get(name);
if (!start) throw new Error(`Name the service to start: ${[...services.keys()].join(', ')}.`);

const app = await start();
app.enableShutdownHooks();
Logger.log(`The ${name} service is ready${'getUrl' in app ? ` at ${await app.getUrl()}` : ''}`, 'Shop');
