import { expect, test } from '@jest/globals';
import { RabbitHealthIndicator } from 'nestjs-warren';
import { withPostgres } from '../support/postgres/suites.js';
import { createVhost } from '../support/rabbit/node.js';
import { failureOf } from '../support/waiting.js';

const describeWithPostgres = withPostgres();
const options = { queues: ['q'] };

describeWithPostgres('the owner of the tables', (world, site) => {
  const other = { ...options, namespace: 'other' };

  test('is the first to start, and another namespace needs a schema of its own', async () => {
    await (await site.start({ options })).close();

    const { message } = await failureOf(site.start({ options: other }));

    expect(message).toMatch(/belongs to virtual host ".+" and namespace "warren", but this application uses .*"other"/);
    expect(message).toContain('its own schema');
    await (await site.start({ options: other, adapter: { schema: 'other' } })).send('q', 1);
    await (await site.start({ options })).send('q', 2);
    await world.expectDepth('q', 2);
  });

  test('can be changed, and an instance of the former one then sends nothing', async () => {
    const former = await site.start({ options });
    await site.query("update warren.warren_outbox_lease set namespace = 'other'");

    await former.send('q', 1);

    const health = () => former.app.get(RabbitHealthIndicator).check().rabbitmq;
    await world.until(() => expect(health().message).toContain('and namespace "other"'));
    expect(await world.depth('q')).toBe(0);
    await site.start({ options: other });
    await world.expectDepth('q', 1);
  });

  test('is recorded again after the tables were emptied', async () => {
    const { send } = await site.start({ options });
    await site.query('truncate warren.warren_outbox_lease');

    await send('q', 1);

    await world.expectDepth('q', 1);
    expect((await failureOf(site.start({ options: other }))).message).toContain('belongs to');
  });
});

describeWithPostgres(
  'a service on another virtual host',
  (world, site) => {
    test('is refused before it can send a row', async () => {
      const vhost = await createVhost(world.node);
      world.onClose(() => vhost.delete());
      const owner = await site.start({ options });
      await owner.close();
      await owner.send('q', 1);

      const { message } = await failureOf(site.start({ options: { ...options, url: vhost.url } }));

      expect(message).toContain(`belongs to virtual host "${world.vhost.name}"`);
      expect(message).toContain(`uses "${vhost.name}"`);
      // The owner is known by its virtual host, and not by the broker's address.
      await site.start({ options: { ...options, url: world.vhost.url } });
      await world.expectDepth('q', 1);
    });
  },
  { only: (world) => Boolean(world.node) },
);
