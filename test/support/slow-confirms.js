function delayConfirms(events, setTimer, currentDelay) {
  let isOpen = true;
  const waiting = [];
  const release = (confirm) => {
    confirm.isDue = true;
    // Confirms keep their order when the delay shrinks.
    while (isOpen && waiting[0]?.isDue) events.confirmed(...waiting.shift().args);
  };
  return {
    returned: (message) => events.returned?.(message),
    cancelled: (tag) => events.cancelled?.(tag),
    drained: () => events.drained?.(),
    closed(error) {
      isOpen = false;
      events.closed?.(error);
    },
    confirmed(...args) {
      const confirm = { args, isDue: false };
      const delay = currentDelay();
      waiting.push(confirm);
      if (delay > 0) setTimer(delay, () => release(confirm));
      else release(confirm);
    },
  };
}

/** Makes each confirm on a connection of the broker port arrive `currentDelay()` milliseconds late. */
export function slowDownConfirms(connection, setTimer, currentDelay) {
  const openChannel = connection.openChannel.bind(connection);
  connection.openChannel = (events) =>
    openChannel(events?.confirmed ? delayConfirms(events, setTimer, currentDelay) : events);
  return connection;
}
