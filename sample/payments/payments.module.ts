import { Module } from '@nestjs/common';
import { CardGateway } from './card-gateway.js';
import { PaymentsController } from './payments.controller.js';

@Module({ controllers: [PaymentsController], providers: [CardGateway] })
export class PaymentsModule {}
