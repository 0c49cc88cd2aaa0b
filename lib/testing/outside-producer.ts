import { BrokerError } from '../broker/broker-error.js';
import type { BrokerConnection } from '../broker/port.js';
import type { Composed } from '../message/compose.js';
import { formatDuration } from '../util/duration.js';
import { ConnectionError, messageOf, RabbitError, UnroutableError } from '../util/errors.js';
import { ignore } from '../util/waiting.js';
import type { MemoryServer } from '../broker/memory/memory-server.js';
import { gaveUp, nackOf, refusalOf } from '../publishing/refusals.js';

const unreachable = (cause: unknown): Error =>
  new ConnectionError(`The memory broker is stopped or was cut off: ${messageOf(cause)}.`, { cause });

/** A connection of the test's own. An application may later give another type to an exchange that it declares. */
export function connectFromOutside(server: MemoryServer): Promise<BrokerConnection> {
  return server
    .connect({ address: 0, name: 'test' }, { closed: ignore, blocked: ignore, unblocked: ignore }, true)
    .catch((cause: unknown) => {
      throw unreachable(cause);
    });
}

/** One confirmed publish on a connection of its own, so that it leaves nothing open. */
export async function publishFromOutside(server: MemoryServer, message: Composed): Promise<void> {
  const connection = await connectFromOutside(server);
  let settle: (error?: unknown) => void = ignore;
  const outcome = new Promise<unknown>((resolve) => (settle = resolve));
  const timer = server.clock.setTimer(message.timeout, () =>
    settle(gaveUp(message, true, `it timed out after ${formatDuration(message.timeout)}.`)),
  );
  const send = async (): Promise<void> => {
    const channel = await connection.openChannel({
      returned: () => settle(new UnroutableError(message.exchange, message.routingKey)),
      confirmed: (_sequence, _multiple, accepted) => settle(accepted ? undefined : nackOf(message)),
      closed: (error) => settle(error ?? 'the connection was lost'),
    });
    await channel.enableConfirms();
    channel.publish(message, message.mandatory);
  };
  send().catch(settle);

  const error = await outcome;
  timer.cancel();
  connection.destroy();
  if (error === undefined) return;
  if (error instanceof RabbitError) throw error;
  throw error instanceof BrokerError ? refusalOf(message, error) : unreachable(error);
}
