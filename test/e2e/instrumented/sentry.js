import * as Sentry from '@sentry/nestjs';

const [collector, isolation] = process.argv.slice(2);
Sentry.init({ dsn: `http://key@${collector}/1`, tracesSampleRate: 1 });

// Sentry instruments only what is loaded after it.
const { APP_FILTER } = await import('@nestjs/core');
const { SentryGlobalFilter, SentryModule } = await import('@sentry/nestjs/setup');
const { run } = await import('./app.js');

await run({
  imports: [SentryModule.forRoot()],
  providers: [{ provide: APP_FILTER, useClass: SentryGlobalFilter }],
  signIn: (id) => Sentry.setUser({ id }),
  ...(isolation && {
    middleware: [{ receive: (_context, next) => Sentry.withIsolationScope(() => next()) }],
  }),
});
await Sentry.close(60_000);
