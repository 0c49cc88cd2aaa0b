// A schedule beside the scenario's queue: its handler, what it sends, and its checks.
import { CronConsumer, DeadLetter } from 'nestjs-warren';
import { loadCron } from '../../lib/schedules/timetable.js';
import { controllerWith } from '../support/handlers.js';
import { ms, RESTART_DELAY } from './scenario.js';
import { time } from './virtual-time.js';

// An import takes real time, in which virtual time would run on.
const Cron = await loadCron();

const TICKS = 'ticks';
const DOWNTIME = ms('1m');
/** A reconnect may come this late after a quiet time. */
const RECOVERY = ms('3m');

const iso = (tick) => new Date(tick).toISOString();

class TickLog {
  /** `{ tick, at, isResent }` for each tick that the broker took. */
  sent = [];
  runs = [];
  startedAt = time.clock.now();
  /** When the first instance with the changed expression started. */
  changedAt = Infinity;
  /** Every tick up to this time is owed. */
  owedUntil = -Infinity;

  constructor({ history }) {
    history.record = ({ routingKey, content, properties }) => {
      if (!routingKey.startsWith(TICKS)) return;
      const { headers = {} } = properties;
      if (headers['warren-attempt'] ?? headers['warren-dead-reason']) return;
      const tick = Date.parse(JSON.parse(content).scheduledFor);
      this.sent.push({ tick, at: time.clock.now(), isResent: headers['warren-tick-resent'] === true });
      time.noteActivity();
    };
  }
}

async function run(world, instance, { scheduledFor }, context) {
  const { takes, failsEvery, ack } = world.scenario.schedule;
  const { runs } = world.ticks;
  const own = { tick: Date.parse(scheduledFor), instance, from: time.now, to: Infinity };
  runs.push(own);
  world.history.note(`${instance.name} starts the tick ${scheduledFor}, attempt ${context.attempt}`);
  await time.sleep(ms(takes));
  own.to = time.now;
  if (instance.state === 'dead') return;
  if (context.attempt === 1 && runs.length % failsEvery === 0) throw new Error('This tick fails once.');
  own.isHandled = true;
  if (ack === 'manual') context.ack();
}

/** Instances that start after the first deploy have the expression `changesTo`. */
export function scheduleControllers(world, instance, { schedule }) {
  if (!schedule) return [];
  const ticks = (world.ticks ??= new TickLog(world.broker));
  const { cron, changesTo, missed, ack, type, retry, keepOrder, isPerInstance } = schedule;
  const isChanged = changesTo && world.history.spellsOf('deploy').length > 0;
  if (isChanged) ticks.changedAt = Math.min(ticks.changedAt, time.clock.now());
  const queue = { name: isPerInstance ? `${TICKS} of ${instance.name}` : TICKS, type };
  const decorators = [
    CronConsumer({ queue, cron: isChanged ? changesTo : cron, missed, ack }),
    DeadLetter({ retry, keepOrder }),
  ];
  return [
    controllerWith(decorators, (tick, context) => instance.state !== 'dead' && run(world, instance, tick, context)),
  ];
}

function unfinishedTicks({ ticks, broker }) {
  const dead = broker.queues().includes(`${TICKS}.dlq`) ? broker.messages(`${TICKS}.dlq`) : [];
  const ended = new Set([
    ...dead.map(({ payload }) => Date.parse(payload.scheduledFor)),
    ...ticks.runs.filter(({ isHandled }) => isHandled).map(({ tick }) => tick),
  ]);
  return ticks.sent.filter(({ tick }) => tick <= ticks.owedUntil && !ended.has(tick));
}

export async function waitForTicks(world) {
  if (!world.ticks) return;
  world.ticks.owedUntil = time.clock.now() + ms('5s');
  await time.sleep(world.brokerTrouble.begun > 0 ? RECOVERY : ms('20s'));
  for (const deadline = time.now + ms('1h'); unfinishedTicks(world).length > 0 && time.now < deadline;)
    await time.sleep(ms('10s'));
}

function namedBy(cron) {
  const times = new Cron(cron, { timezone: 'UTC' });
  const after = (moment) => times.nextRun(new Date(moment)).getTime();
  return { after, has: (tick) => after(tick - 1) === tick };
}

/** Whether the broker took no publishes around that time, or stopped before a sender that was cut off could be back. */
function isInBrokerTrouble({ history, ticks }, tick) {
  const moment = tick - ticks.startedAt;
  const lastCut = history.cuts.findLast(({ at }) => at <= moment)?.at ?? -Infinity;
  const sendableAt = Math.max(moment, lastCut + RESTART_DELAY);
  return history
    .spellsOf('stopBroker', 'memoryAlarm')
    .some(({ from, to }) => from <= sendableAt && moment <= to + RECOVERY);
}

const firstCopies = ({ ticks }) => ticks.sent.filter(({ isResent }) => !isResent);

const CHECKS = {
  *'tick-missed'(world) {
    const { cron, changesTo = cron, missed } = world.scenario.schedule;
    const { sent, startedAt, changedAt, owedUntil } = world.ticks;
    const [first, second] = [namedBy(cron), namedBy(changesTo)];
    const isSent = new Set(sent.map(({ tick }) => tick));
    const mayLeaveOut = missed !== 'all' || changedAt < Infinity;
    // Until an instance has had the lock, the schedule has not begun.
    const begin = world.history.spells.some(({ from }) => from === 0) ? sent[0]?.tick : startedAt;
    let gapFrom;
    for (let tick = first.after(begin ?? owedUntil); tick <= owedUntil; tick = first.after(tick)) {
      if (isSent.has(tick)) gapFrom = undefined;
      if (isSent.has(tick) || (tick > changedAt && !second.has(tick))) continue;
      gapFrom ??= tick;
      const resumedAt = sent.find((each) => each.tick > gapFrom)?.at ?? Infinity;
      const isDowntime = isInBrokerTrouble(world, tick) && (resumedAt - gapFrom > DOWNTIME || changedAt < resumedAt);
      if (!(mayLeaveOut && isDowntime)) yield `The tick ${iso(tick)} was never sent.`;
    }
  },

  *'tick-doubled'(world) {
    const twice = (ticks) => ticks.map(({ tick }) => tick).find((tick, index, all) => all.indexOf(tick) < index);
    const handled = world.history.interruptions === 0 ? world.ticks.runs.filter(({ isHandled }) => isHandled) : [];
    const [sent, run] = [twice(firstCopies(world)), twice(handled)];
    if (sent) yield `The tick ${iso(sent)} was sent twice.`;
    if (run) yield `The tick ${iso(run)} was handled twice, with no fault.`;
  },

  *'tick-not-due'({ scenario, ticks }) {
    const { cron, changesTo = cron } = scenario.schedule;
    const [first, second] = [namedBy(cron), namedBy(changesTo)];
    for (const { tick, at } of ticks.sent) {
      const isNamed = (tick > ticks.startedAt && first.has(tick)) || (tick > ticks.changedAt && second.has(tick));
      if (!isNamed || at < tick) yield `The tick ${iso(tick)} was sent at ${iso(at)}.`;
    }
  },

  *'ticks-burst'(world) {
    const { missed = 'latest' } = world.scenario.schedule;
    // An alarm can hold up one transaction that had begun.
    const held = Number(world.history.spellsOf('memoryAlarm').length > 0);
    const most = { latest: 1, skip: 0, all: Infinity }[missed] + held;
    const stale = firstCopies(world).filter(({ tick, at }) => at - tick > DOWNTIME);
    for (const { at } of stale) {
      const count = stale.filter((other) => other.at === at).length;
      if (count > most) yield `${count} ticks that were over a minute old were sent at ${iso(at)}.`;
    }
  },

  *'tick-lost'(world) {
    if (world.scenario.schedule.ack === 'on-delivery') return;
    for (const { tick } of unfinishedTicks(world)) yield `The tick ${iso(tick)} was neither handled nor dead-lettered.`;
  },

  *'ticks-overlap'({ ticks, history }) {
    for (const [index, later] of ticks.runs.entries()) {
      const isCut = ({ instance, from }) =>
        history.cuts.some((cut) => cut.instance === instance && cut.at >= from && cut.at <= later.from);
      const running = ticks.runs.slice(0, index).find((earlier) => earlier.to > later.from && !isCut(earlier));
      if (running) yield `The tick ${iso(later.tick)} started while ${iso(running.tick)} was running.`;
    }
  },
};

export const scheduleChecks = Object.fromEntries(
  Object.entries(CHECKS).map(([name, check]) => [name, (world) => (world.ticks ? check(world) : [])]),
);

/** Time begins at midnight on 1 January. Each expression soon ends, since a scenario can last for weeks. */
export const CRONS = ['*/5 0-2 0 1 1 *', '0-29 0 0 1 1 *', '*/20 0-14 0 1 1 *', '*/10 0-7 1 1 *', '0 */3 1-3 1 *'];

const sabotaged = (sabotage, events = [], instances = 1) => {
  const schedule = { cron: CRONS[0], takes: '3s' };
  return { instances, schedule, sabotage: { schedule: { ...schedule, ...sabotage } }, handler: {}, events };
};

export const SABOTAGED_SCHEDULES = {
  'tick-missed': sabotaged({ cron: CRONS[2] }),
  'tick-doubled': sabotaged({ isPerInstance: true }, [], 2),
  'tick-not-due': sabotaged({ cron: CRONS[1] }),
  'ticks-burst': sabotaged({ missed: 'all' }, [{ after: '1s', do: 'stopBroker', for: '2m' }]),
  'tick-lost': sabotaged({ ack: 'on-delivery' }, [{ after: '6s', do: 'kill' }]),
  'ticks-overlap': sabotaged({ isPerInstance: true }, [], 2),
};
