// The application's handler: it calls a provider, which may be down, with messages that may be bad.
import { once } from 'node:events';
import { NonRetryableError } from 'nestjs-warren';
import { ms } from './scenario.js';
import { time } from './virtual-time.js';

/** What becomes of one message in one call. A bad message is bad whether or not the provider is up. */
function outcomeOf(message, outage, { inOutage }) {
  const { fault, calls } = message;
  if (fault === 'crashes' || fault === 'crashesAtOnce') return 'crashed';
  if (fault === 'isRefused') return 'refused';
  if (fault === 'failsOnce' ? !calls.some((call) => call.outcomeOf(message) === 'failed') : fault) return 'failed';
  if (outage) return inOutage === 'defers' ? 'deferred' : 'unavailable';
  return 'handled';
}

/** Between half of `takes` and all of it, so that calls overtake each other. */
const durationOf = ({ number }, takes) => Math.ceil(ms(takes) * (1 - ((number * 3) % 5) / 8));

export async function handle(world, instance, payload, context) {
  const { scenario, history, outage } = world;
  const { consumer = {}, handler } = scenario;
  const contexts = consumer.batch ? context.messages : [context];
  const messages = [payload].flat().map(({ id }) => history.messages.get(id));
  const outcomes = messages.map((message) => outcomeOf(message, outage, handler));
  const call = history.begin({ instance, messages, outage, attempts: contexts.map(({ attempt }) => attempt) });
  const has = (fault) => messages.some((message) => message.fault === fault);
  context.signal.addEventListener('abort', () => instance.state === 'stopping' && history.abandon(call));

  if (has('hangs') || (handler.inOutage === 'hangs' && outcomes.includes('unavailable'))) {
    // In a batch, the others are done before the one that hangs.
    settleEach((outcome) => outcome === 'handled' || outcome === 'deferred');
    if (!context.signal.aborted) await once(context.signal, 'abort');
  } else if (messages[0].takes && outcomes[0] === 'handled') {
    call.busyUntil = time.now + ms(messages[0].takes);
    await time.sleep(ms(messages[0].takes));
  } else if (!has('crashesAtOnce')) {
    await time.sleep(durationOf(messages[0], handler.takes));
  }
  if (instance.state === 'dead') return;
  if (outcomes.includes('crashed')) {
    history.end(
      call,
      outcomes.map((outcome) => (outcome === 'crashed' ? outcome : undefined)),
    );
    return instance.die('crash');
  }
  history.end(call, outcomes);

  const fails = outcomes.includes('failed') || outcomes.includes('unavailable');
  if (outcomes[0] === 'refused' && !consumer.batch) throw new NonRetryableError('The provider refuses this message.');
  settleEach((outcome) => outcome !== 'handled' || fails || consumer.ack === 'manual');
  if (fails)
    throw outcomes.includes('failed') ? new TypeError('This message is bad.') : new Error('The provider is down.');

  function settleEach(isWanted) {
    outcomes.forEach((outcome, index) => {
      if (!isWanted(outcome)) return;
      if (outcome === 'handled') {
        call.outcomes[index] = outcome;
        contexts[index].ack();
      } else if (outcome === 'refused') contexts[index].reject('The provider refuses this message.');
      else if (outcome === 'deferred') contexts[index].defer(handler.defersFor);
    });
  }
}
