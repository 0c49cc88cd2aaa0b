// Runs before every test file. Nearly every test makes new queues on a node that is never killed, and would wait seconds
// for RabbitMQ to save them. Child processes keep the real time, and so do the tests that ask for it.
import { CONNECTING } from '../../lib/util/tuning/connection.js';

export const REAL_SAVE_TIME: number = CONNECTING.queueSaveTime;

/** Applies to the connections that open afterwards. */
export const setSaveTime = (queueSaveTime: number) => void Object.assign(CONNECTING, { queueSaveTime });

setSaveTime(0);
