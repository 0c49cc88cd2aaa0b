// Quick administration over HTTP. `node` is a node started with `management`, or its descriptor.
import { randomUUID } from 'node:crypto';
import { LOOPBACK } from './ports.js';

const TIMEOUT_MS = 30_000;

/** Calls the management API. `path` is a list of segments, which are escaped here. */
export async function callManagement(node, method, path, body) {
  if (!node.managementPort) throw new Error(`${node.name} was started without { management: true }.`);
  const route = `/api/${path.map(encodeURIComponent).join('/')}`;
  const response = await fetch(`http://${LOOPBACK}:${node.managementPort}${route}`, {
    method,
    // A kept connection would be dead after a restart of the node.
    headers: { authorization: `Basic ${btoa('guest:guest')}`, 'content-type': 'application/json', connection: 'close' },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  const text = await response.text();
  if (!response.ok) throw new Error(`${method} ${route} on RabbitMQ ${node.version}: ${response.status} ${text}`);
  return text ? JSON.parse(text) : undefined;
}

export function amqpUrl(port, { user = 'guest', password = 'guest', vhost } = {}) {
  const path = vhost === undefined ? '' : `/${encodeURIComponent(vhost)}`;
  return `amqp://${encodeURIComponent(user)}:${encodeURIComponent(password)}@${LOOPBACK}:${port}${path}`;
}

/** An empty virtual host, in which guest may do everything. */
export async function createVhost(node, name = `test-${randomUUID()}`) {
  await callManagement(node, 'PUT', ['vhosts', name], {});
  return {
    node,
    name,
    url: amqpUrl(node.port, { vhost: name }),
    delete: () => callManagement(node, 'DELETE', ['vhosts', name]),
  };
}

/** `vhost` is a name or a result of `createVhost`. The three permissions are regular expressions, as strings. */
export async function createUser(node, options = {}) {
  const { name = `test-${randomUUID()}`, password = randomUUID(), tags = '' } = options;
  const { configure = '.*', write = '.*', read = '.*' } = options;
  const vhost = options.vhost?.name ?? options.vhost ?? '/';
  await callManagement(node, 'PUT', ['users', name], { password, tags });
  await callManagement(node, 'PUT', ['permissions', vhost, name], { configure, write, read });
  return {
    name,
    password,
    url: amqpUrl(node.port, { user: name, password, vhost }),
    delete: () => callManagement(node, 'DELETE', ['users', name]),
  };
}

/** Imports into one virtual host when given a result of `createVhost`, and into the whole broker when given a node. */
export async function importDefinitions(target, definitions) {
  if (target.node) await callManagement(target.node, 'POST', ['definitions', target.name], definitions);
  else await callManagement(target, 'POST', ['definitions'], definitions);
}

/** Message counts in this list lag by seconds. A passive declaration gives the exact number. */
export function listQueues(vhost) {
  return callManagement(vhost.node, 'GET', ['queues', vhost.name]);
}

/** Includes the default exchange and the `amq.*` ones. */
export function listExchanges(vhost) {
  return callManagement(vhost.node, 'GET', ['exchanges', vhost.name]);
}

export function listBindings(vhost) {
  return callManagement(vhost.node, 'GET', ['bindings', vhost.name]);
}
