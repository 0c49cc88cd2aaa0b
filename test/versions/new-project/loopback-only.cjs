// Preloaded into a scaffolded project's processes and threads, which must talk to this machine alone.
const { appendFileSync } = process.getBuiltinModule('node:fs');
const { Socket } = process.getBuiltinModule('node:net');

const { connect } = Socket.prototype;

function hostIn(args) {
  // net.connect() passes its arguments on as one array.
  const [first, second] = args.flat();
  const host = typeof first === 'object' ? first.host : second;
  return typeof host === 'string' ? host : 'localhost';
}

Socket.prototype.connect = function (...args) {
  const host = hostIn(args);
  if (['localhost', '127.0.0.1', '::1'].includes(host)) return connect.apply(this, args);
  appendFileSync(process.env.REFUSED_HOSTS, `${host}\n`);
  throw new Error(`A scaffolded project may not connect to ${host}.`);
};
