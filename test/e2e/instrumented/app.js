// An application that takes two orders over HTTP and handles them on the memory broker. The second one fails.
import 'reflect-metadata';
import { Controller, Get, Inject, Module, Query } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Payload } from '@nestjs/microservices';
import { QueueConsumer, RabbitClient, RabbitModule, rabbitTransport } from 'nestjs-warren';
import { MemoryBroker } from 'nestjs-warren/testing';

/** Prints what was handled and what was dead-lettered. */
export async function run({ imports = [], providers = [], middleware = [], signIn = () => {} } = {}) {
  const handled = [];

  class Orders {
    constructor(client) {
      this.client = client;
    }

    place(user) {
      return this.client.publish('orders', { user });
    }

    handle({ user }) {
      if (!user) throw new RangeError('no user');
      signIn(user);
      handled.push(user);
    }
  }
  const decorate = (name, decorator, parameter) => {
    parameter(Orders.prototype, name, 0);
    const descriptor = Object.getOwnPropertyDescriptor(Orders.prototype, name);
    Object.defineProperty(Orders.prototype, name, Reflect.decorate([decorator], Orders.prototype, name, descriptor));
  };
  decorate('place', Get('orders'), Query('user'));
  decorate('handle', QueueConsumer('orders'), Payload());
  Inject(RabbitClient)(Orders, undefined, 0);
  Controller()(Orders);

  const broker = new MemoryBroker({ idleTimeout: '60s' });
  class AppModule {}
  const rabbit = RabbitModule.forRoot({ broker, middleware });
  Module({ imports: [...imports, rabbit], controllers: [Orders], providers })(AppModule);

  const app = await NestFactory.create(AppModule, { logger: false, abortOnError: false });
  app.connectMicroservice(rabbitTransport(), { inheritAppConfig: true });
  await app.startAllMicroservices();
  await app.listen(0, '127.0.0.1');
  for (const query of ['?user=first', '']) {
    await (await fetch(`${await app.getUrl()}/orders${query}`)).text();
    await broker.idle();
  }
  const deadLetters = broker.messages('orders.dlq').map(({ deadLetter }) => deadLetter.error.message);
  await app.close();
  console.log(JSON.stringify({ handled, deadLetters }));
}
