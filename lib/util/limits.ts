// Limits on sizes: those that users can set, and those that AMQP, amqplib and RabbitMQ impose.

export const KiB = 1024;
export const MiB = 1024 * KiB;

/** Sizes past which a message is refused when published, and parked unread when it arrives. */
export interface Limits {
  /** Bytes of a body as it travels. 16 MiB by default, like RabbitMQ 4. */
  bodySize: number;
  /** Bytes of a compressed body once expanded. 64 MiB by default. */
  decompressedSize: number;
  /** Bytes of encoded headers. 32 KiB by default, 56 KiB at most. */
  headerSize: number;
  /** Publishes that may await their confirm at once. 250,000 by default. */
  bufferedMessages: number;
  /** Bytes that those publishes may hold. 256 MiB by default. */
  bufferedBytes: number;
  /** Bytes of decoded bodies that one queue's handlers may hold; as many again may wait undecoded. 128 MiB by default. */
  consumerBytes: number;
}

export const DEFAULT_LIMITS: Limits = {
  bodySize: 16 * MiB,
  decompressedSize: 64 * MiB,
  headerSize: 32 * KiB,
  bufferedMessages: 250_000,
  bufferedBytes: 256 * MiB,
  consumerBytes: 128 * MiB,
};

/** amqplib encodes 64 KiB of headers, and a dead letter needs room for its record. */
export const LARGEST_HEADER_SIZE = 56 * KiB;
/** AMQP counts prefetch in 16 bits. */
export const LARGEST_PREFETCH = 65_535;
export const DEEPEST_HEADER = 32;
/** Ten years: the longest TTL that RabbitMQ takes. */
export const LONGEST_TTL = 315_360_000_000;
