import { expect, test } from '@jest/globals';
import { onRabbit } from '../faults/support.js';
import { startProcess } from '../package/processes.js';
import { createUser } from '../support/rabbit/node.js';
import { describeOnBrokers } from '../support/world.js';
import { warren } from './warren.js';

describeOnBrokers(
  'warren relay',
  (world) => {
    test('delivers the delays of a publisher that has exited, until it is told to stop', async () => {
      const { url } = world.vhost;
      await world.declareQueue('q');
      const publish = () => warren(['publish', 'q', '1', '--delay', '100ms', '--namespace', 'own'], { url });
      expect((await publish()).stderr).toMatch(/nobody consumes "own.v2.due".*warren relay/);

      const relay = startProcess(process.execPath, [
        'dist/esm/cli/warren.js',
        'relay',
        '--namespace',
        'own',
        '--url',
        url,
      ]);
      world.onClose(() => relay.child.kill('SIGKILL'));
      await world.until(() => expect(relay.output.stderr).toContain('Relaying'), 20_000);
      expect((await publish()).stderr).toBe('');
      await world.expectDepth('q', 2);

      relay.child.kill('SIGTERM');
      expect(await relay.ended).toEqual({ code: 0, stdout: '', stderr: 'Relaying from "own.v2.due".\n' });
    });

    test('fails if its user may not relay', async () => {
      const user = await createUser(world.node, { vhost: world.vhost, read: '^$' });
      world.onClose(user.delete);

      const { code, stderr } = await warren(['relay'], { url: user.url });
      expect([code, stderr]).toEqual([4, expect.stringMatching(/^warren: This process relays no.*warren.v2.due.*\n$/)]);
    });
  },
  onRabbit,
);
