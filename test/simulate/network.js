import { time } from './virtual-time.js';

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
    const openChannel = connection.openChannel.bind(connection);
    connection.openChannel = (channelEvents) => openChannel(this.#withSlowConfirms(channelEvents));
    return connection;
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

  #withSlowConfirms(events) {
    if (!events?.confirmed) return events;
    let isOpen = true;
    let waiting = 0;
    let lastDue = 0;
    return {
      // The listeners may be methods of a class.
      returned: (message) => events.returned?.(message),
      cancelled: (tag) => events.cancelled?.(tag),
      drained: () => events.drained?.(),
      closed(error) {
        isOpen = false;
        events.closed?.(error);
      },
      confirmed: (...confirm) => {
        const delay = this.#confirmDelay();
        if (delay === 0 && waiting === 0) return events.confirmed(...confirm);
        waiting++;
        lastDue = Math.max(lastDue, time.now + delay);
        time.after(lastDue - time.now, () => {
          waiting--;
          if (isOpen) events.confirmed(...confirm);
        });
      },
    };
  }
}
