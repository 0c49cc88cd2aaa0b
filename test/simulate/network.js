import { slowDownConfirms } from '../support/slow-confirms.js';
import { time } from './virtual-time.js';

/** A takeover or a read of a journal begins with a new consumer. Late timers would make it miss its deadline. */
function noteNewConsumers(connection) {
  const openChannel = connection.openChannel.bind(connection);
  connection.openChannel = async (events) => {
    const channel = await openChannel(events);
    const consume = channel.consume.bind(channel);
    channel.consume = (...args) => (time.noteActivity(), consume(...args));
    return channel;
  };
}

/** The broker port as one instance sees it: the memory broker, behind a network that can fail. */
export class Network {
  clock = time.clock;
  #broker;
  #confirmDelay;
  #connections = new Set();
  #isUnplugged = false;

  constructor(broker, confirmDelay) {
    this.#broker = broker;
    this.#confirmDelay = confirmDelay;
    this.addresses = broker.addresses;
    this.user = broker.user;
  }

  async connect(request, events) {
    const connection = await this.#broker.connect(request, events);
    if (this.#isUnplugged) {
      connection.destroy();
      throw new Error('The process has ended.');
    }
    this.#connections.add(connection);
    noteNewConsumers(connection);
    return slowDownConfirms(connection, (delay, fire) => time.after(delay, fire), this.#confirmDelay);
  }

  /** Time moves by itself here, so nobody asks what the instance is doing. */
  watch() {
    return () => {};
  }

  /** Drops the connections. What the broker has not read by now is lost. */
  cut() {
    for (const connection of this.#connections) connection.silence();
    for (const connection of this.#connections) connection.closeAtBroker(new Error('read ECONNRESET'));
    this.#connections.clear();
  }

  /** Nothing more reaches the broker, as when the process has died. */
  unplug() {
    this.#isUnplugged = true;
    this.cut();
  }
}
