// The suites that `npm test` leaves out only because of their number of cases.
import main, { EXTENDED } from './main.config.js';

export default { ...main, testMatch: EXTENDED };
