import { OTLPTraceExporter } from '@opentelemetry/exporter-trace-otlp-http';
import { NestInstrumentation } from '@opentelemetry/instrumentation-nestjs-core';
import { BatchSpanProcessor, NodeTracerProvider } from '@opentelemetry/sdk-trace-node';
import { run } from './app.js';

const exporter = new OTLPTraceExporter({ url: `http://${process.argv[2]}/v1/traces`, timeoutMillis: 60_000 });
const provider = new NodeTracerProvider({ spanProcessors: [new BatchSpanProcessor(exporter)] });
provider.register();

// By itself it patches only a Nest below 12, so its patches are applied by hand.
for (const { files } of new NestInstrumentation({ enabled: false }).getModuleDefinitions())
  for (const file of files) file.patch(await import(file.name), 'installed');

await run();
await provider.shutdown();
