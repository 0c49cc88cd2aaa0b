import type { DynamicModule } from '@nestjs/common';
import { ConfigModule, ConfigService } from '@nestjs/config';
import { RabbitModule, type RabbitModuleOptions } from 'nestjs-warren';

/** What every service imports once: its settings, and its connection to the broker. */
export function infrastructure(overrides: RabbitModuleOptions = {}): (DynamicModule | Promise<DynamicModule>)[] {
  return [
    ConfigModule.forRoot({ isGlobal: true }),
    RabbitModule.forRootAsync({
      inject: [ConfigService],
      useFactory: (config: ConfigService) => ({
        url: config.get<string>('AMQP_URL'),
        topology: config.get<RabbitModuleOptions['topology']>('AMQP_TOPOLOGY'),
        ...overrides,
      }),
    }),
  ];
}
