import { Body, Controller, Get, HttpCode, Param, Post } from '@nestjs/common';
import { IsInt, IsNotEmpty, IsString, Min } from 'class-validator';
import { OrdersService, type Order } from './orders.service.js';

class PlaceOrderDto {
  @IsString()
  @IsNotEmpty()
  sku!: string;

  @IsInt()
  @Min(1)
  quantity!: number;
}

class PayDto {
  @IsString()
  @IsNotEmpty()
  card!: string;
}

@Controller('orders')
export class OrdersController {
  constructor(private readonly orders: OrdersService) {}

  @Post()
  place(@Body() { sku, quantity }: PlaceOrderDto): Promise<Order> {
    return this.orders.place(sku, quantity);
  }

  @Post(':id/payment')
  @HttpCode(202)
  pay(@Param('id') id: string, @Body() { card }: PayDto): Promise<Order> {
    return this.orders.pay(id, card);
  }

  @Get(':id')
  get(@Param('id') id: string): Order {
    return this.orders.get(id);
  }
}
