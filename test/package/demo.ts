import { expect } from '@jest/globals';
import { mustRun } from './processes.js';

export const DEMO = ['sample/dist/demo.js'];

/** Runs the demo, which must end by itself having shown its four orders. */
export async function expectDemo(env: Record<string, string> = {}) {
  const { stdout } = await mustRun(process.execPath, DEMO, { env });

  expect(stdout).toContain(env.AMQP_URL ? 'runs on RabbitMQ' : 'runs on the memory broker');
  expect(stdout).toMatch(/^paid +order \S+ was charged on attempt 1$/m);
  expect(stdout).toMatch(/^retried +order \S+ was charged on attempt 2$/m);
  expect(stdout).toMatch(/^dead-lettered +order \S+ is in payments.dlq after 3 attempts: The bank is down$/m);
  expect(stdout).toMatch(/^expired +order \S+ was unpaid for 5s$/m);
}
