import { randomUUID } from 'node:crypto';
import { buffer } from 'node:stream/consumers';
import { Codecs } from '../message/codecs.js';
import { destinationOf, type MessageOptions } from '../message/compose.js';
import type { Services } from '../runtime/services.js';
import { DEFAULT_LIMITS } from '../util/limits.js';
import { quote, UnroutableError } from '../util/errors.js';
import { defineCommand, misuse, parseHeader, wholeNumber, type Flags, type Invocation } from './command.js';
import { CONNECTION_FLAGS, NAMESPACE_FLAG, readGivenFile, withClient } from './connect.js';
import { hasExchange, isForMissing, noSuch } from './lookup.js';

const MESSAGE_FLAGS = {
  exchange: { short: 'e', value: 'name', help: "with none, the key is a queue's name" },
  file: { short: 'f', value: 'path', help: 'read the body from a file' },
  header: { short: 'H', value: 'name=text', multiple: true, help: 'a header; may be repeated' },
  'content-type': { value: 'type', help: 'application/json by default, and then the body must be JSON' },
  'content-encoding': { value: 'name', help: 'what the body is already compressed with' },
  id: { value: 'id', help: 'the message id' },
  priority: { value: 'n', help: '0 to 255' },
  timeout: { value: 'duration', help: 'how long to wait: 30s for a confirm and 10s for a reply by default' },
} satisfies Flags;

type Sending = Invocation<typeof MESSAGE_FLAGS>;

async function readBody({ rest: body, flags: { file }, terminal }: Sending): Promise<Buffer> {
  const { stdin } = terminal.surroundings;
  if (body !== undefined && file !== undefined) misuse('Give the body as an argument or with --file, not both.');
  if (body === '-' || file === '-') return buffer(stdin);
  if (file !== undefined) return readGivenFile(file, 'file');
  return body !== undefined || stdin.isTTY ? Buffer.from(body ?? '') : buffer(stdin);
}

/** The body goes out byte for byte. It is decoded here only to catch what the shell's quoting did to it. */
async function readMessage(invocation: Sending): Promise<{ content: Buffer; options: MessageOptions }> {
  const { flags } = invocation;
  const described = {
    contentType: flags['content-type'] ?? 'application/json',
    contentEncoding: flags['content-encoding'],
  };
  const options = {
    ...described,
    exchange: flags.exchange,
    headers: flags.header && Object.fromEntries(flags.header.map(parseHeader)),
    messageId: flags.id,
    priority: wholeNumber(flags.priority, 'priority'),
    timeout: flags.timeout,
  };
  const content = await readBody(invocation);
  if (content.length > DEFAULT_LIMITS.bodySize) misuse(`The body is over ${DEFAULT_LIMITS.bodySize} bytes.`);
  if (flags['content-type'] === undefined && new Codecs().decodeOrBytes({ content, properties: described }) === content)
    misuse('The body is not valid JSON. Check its quoting, or give --content-type, such as text/plain.');
  return { content, options };
}

/** Rewords routing errors. The library's own advice names options that the command line does not have. */
async function inCommandTerms(error: unknown, { subject: key, flags }: Sending, services: Services): Promise<never> {
  const { exchange = '' } = flags;
  if (exchange && isForMissing(error) && !(await hasExchange(services, exchange).catch(() => true)))
    throw noSuch('exchange', exchange);
  // An error with a different message comes from a server that has no handler.
  if (!(error instanceof UnroutableError) || !error.message.startsWith(new UnroutableError(exchange, key).message))
    throw error;
  const problem = exchange
    ? `No queue is bound to exchange ${quote(exchange)} for key ${quote(key)}.`
    : `There is no queue ${quote(key)}. If that is a routing key, give --exchange.`;
  throw new UnroutableError(exchange, key, problem);
}

export const publish = defineCommand({
  name: 'publish',
  operands: ['<key>', '[body]'],
  summary: 'Publish a message, and wait until a queue has it.',
  flags: {
    ...MESSAGE_FLAGS,
    delay: { value: 'duration', help: 'wait in the broker this long first' },
    ttl: { value: 'duration', help: 'expire after this long in its queue' },
    'partition-key': { value: 'key', help: 'messages with one key keep their order in a partitioned queue' },
    'no-declare': { help: 'do not create the queues that --delay waits in' },
    ...NAMESPACE_FLAG,
    ...CONNECTION_FLAGS,
  },
  async run(invocation) {
    const { subject: routingKey, rest, flags, terminal } = invocation;
    const { content, options } = await readMessage(invocation);
    if (content.length === 0 && rest !== '')
      misuse("There is no body. Give it as an argument, with --file or on standard input; '' sends an empty one.");

    const { delay, ttl, namespace, exchange = '', id: messageId = randomUUID() } = flags;
    await withClient(
      invocation,
      { namespace, topology: flags['no-declare'] ? 'none' : 'declare' },
      async (client, { services }) => {
        await client
          .publish(routingKey, content, { ...options, messageId, delay, ttl, partitionKey: flags['partition-key'] })
          .catch((error: unknown) => inCommandTerms(error, invocation, services));
        const warning = await services.delayer.unattended();
        if (warning) terminal.note(warning);
      },
    );
    terminal.result({ messageId, exchange, routingKey, delay }, () => [
      `Published ${messageId} to ${destinationOf({ exchange, routingKey })}${delay ? `, due in ${delay}` : ''}.`,
    ]);
  },
});

export const call = defineCommand({
  name: 'call',
  operands: ['<key>', '[body]'],
  summary: 'Call an RPC handler, and print its reply as JSON.',
  flags: { ...MESSAGE_FLAGS, stream: { help: 'print each reply of a stream, one a line' }, ...CONNECTION_FLAGS },
  async run(invocation) {
    const { subject: routingKey, flags, terminal } = invocation;
    const { content, options } = await readMessage(invocation);
    const print = (reply: unknown): void => {
      const value = Buffer.isBuffer(reply) ? { base64: reply.toString('base64') } : (reply ?? null);
      if (flags.stream || terminal.wantsJson) terminal.print([JSON.stringify(value)]);
      else terminal.printJson(value);
    };
    await withClient(invocation, {}, async (client, { services }) => {
      try {
        if (!flags.stream) print(await client.request(routingKey, content, options));
        else for await (const reply of client.stream(routingKey, content, options)) print(reply);
      } catch (error) {
        await inCommandTerms(error, invocation, services);
      }
    });
  },
});
