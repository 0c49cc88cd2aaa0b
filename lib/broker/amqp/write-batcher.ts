import type { Readable, Writable } from 'node:stream';
import type { Channel, ChannelModel } from 'amqplib';
import { CONNECTING } from '../../util/tuning/connection.js';
import { innerConnection, pendingFrames } from './internals.js';

/**
 * Left alone, amqplib writes a channel's frames in the event loop's next turn, each by itself. With Nagle's algorithm
 * off, each is a system call here and a packet for the broker to read, and the broker idles until that turn. This writes
 * them together, and part-way through a long run, so that the broker works meanwhile.
 */
export class WriteBatcher {
  private readonly frames: Readable;
  private readonly socket: Writable;
  private count = 0;
  private bytes = 0;
  private isScheduled = false;

  constructor(model: ChannelModel, channel: Channel) {
    this.frames = pendingFrames(model, channel);
    this.socket = innerConnection(model).stream;
  }

  /** Call it after handing amqplib a message with a body of this size, or a method. */
  written(size = 0): void {
    if (++this.count >= CONNECTING.messagesPerWrite || (this.bytes += size) >= CONNECTING.bytesPerWrite) this.flush();
    else if (!this.isScheduled) {
      this.isScheduled = true;
      process.nextTick(this.afterTick);
    }
  }

  private readonly afterTick = (): void => {
    this.isScheduled = false;
    this.flush();
  };

  /** What the socket has no room for is left to amqplib. */
  private flush(): void {
    const { frames, socket } = this;
    this.count = this.bytes = 0;
    socket.cork();
    while (frames.readableLength > 0 && socket.writable && !socket.writableNeedDrain) socket.write(frames.read());
    socket.uncork();
  }
}
