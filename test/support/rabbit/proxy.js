import { connect, createServer } from 'node:net';
import { close, listen, LOOPBACK, reservePorts } from './ports.js';

/** A TCP proxy to a loopback port, which fails on demand in the ways that a network does. */
export async function startProxy(targetPort) {
  const links = new Set();
  let frozen = false;
  let refusing = false;

  const server = createServer({ noDelay: true, allowHalfOpen: true }, (client) => {
    if (refusing) return void client.resetAndDestroy();
    const target = connect({ host: LOOPBACK, port: targetPort, noDelay: true, allowHalfOpen: true });
    const link = createLink(client, target, () => links.delete(link));
    links.add(link);
    if (!frozen) link.thaw();
  });
  const { ports, release } = await reservePorts();
  await listen(server, ports[0]);

  function cut() {
    for (const link of links) link.cut();
  }

  return {
    port: ports[0],
    /** Connections that are open now. */
    get connectionCount() {
      return links.size;
    },
    /** Resets the open connections, and loses what was on its way. New ones are still accepted. */
    cut,
    /** Open and new connections go silent: neither bytes nor a close get through until `thaw()`. */
    freeze() {
      frozen = true;
      for (const link of links) link.freeze();
    },
    thaw() {
      frozen = false;
      for (const link of links) link.thaw();
    },
    /** Resets new connections at once, until `accept()`. Open ones are left alone. */
    refuse() {
      refusing = true;
    },
    accept() {
      refusing = false;
    },
    /** New connections go to another loopback port. */
    retarget(port) {
      targetPort = port;
    },
    async close() {
      cut();
      await Promise.all([close(server), release()]);
    },
  };
}

/** Joins two sockets, and starts frozen. */
function createLink(client, target, onGone) {
  const directions = [
    [client, target],
    [target, client],
  ];
  let flowing = false;
  const held = [];
  const whenFlowing = (action) => (flowing ? action() : held.push(action));

  function cut() {
    for (const socket of [client, target]) {
      // A reset waits for a pending connect, and fails on a socket that has begun to shut down.
      if (socket.readyState === 'open') socket.resetAndDestroy();
      else socket.destroy();
    }
    onGone();
  }

  for (const [from, to] of directions) {
    from.on('end', () => whenFlowing(() => to.end()));
    from.on('error', () => whenFlowing(cut));
    from.on('close', () => to.destroyed && onGone());
  }

  return {
    cut,
    freeze() {
      flowing = false;
      for (const [from, to] of directions) from.unpipe(to);
    },
    thaw() {
      if (flowing) return;
      flowing = true;
      for (const [from, to] of directions) from.pipe(to, { end: false });
      for (const action of held.splice(0)) action();
    },
  };
}
