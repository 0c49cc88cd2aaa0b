export const ReplyCode = {
  connectionForced: 320,
  accessRefused: 403,
  notFound: 404,
  resourceLocked: 405,
  preconditionFailed: 406,
  frameError: 501,
  commandInvalid: 503,
  notAllowed: 530,
  notImplemented: 540,
  internalError: 541,
} as const;

/** The message of the error from `openChannel` on a connection that has reached its `channel_max`. */
export const NO_CHANNELS_LEFT = 'No channels left to allocate';

/** The broker closed a channel or connection. The message is its reply text, such as `NOT_FOUND - no queue 'a'…`. */
export class BrokerError extends Error {
  override readonly name = 'BrokerError';

  constructor(
    readonly replyCode: number,
    replyText: string,
  ) {
    super(replyText);
  }
}

export function hasReplyCode(error: unknown, replyCode: number): error is BrokerError {
  return error instanceof BrokerError && error.replyCode === replyCode;
}
