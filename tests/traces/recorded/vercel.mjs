// The agent in Vercel's AI SDK: node vercel.mjs VERSION URL SCENARIO. It posts its spans to URL.
import { createRequire } from "node:module";

const [version, url, scenario] = process.argv.slice(2);
const { system, schema, answer, temperature, turns } = JSON.parse(scenario);
const require = createRequire(`${process.env.NODE_MODULES}/`);
const ai = require(`ai${version}`);
const { trace } = require("@opentelemetry/api");
const { OTLPTraceExporter } = require("@opentelemetry/exporter-trace-otlp-http");
const { NodeTracerProvider, SimpleSpanProcessor } = require("@opentelemetry/sdk-trace-node");

const exporter = new OTLPTraceExporter({ url: `${url}/spans` });
const provider = new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] });
provider.register();
ai.registerTelemetry?.(new (require("@ai-sdk/otel").OpenTelemetry)());

const model = require(`openai${version}`).createOpenAI({ baseURL: url, apiKey: "none" }).chat("m");
const input = { [version === "4" ? "parameters" : "inputSchema"]: ai.jsonSchema(schema) };
const tools = { find: ai.tool({ description: "Finds it.", ...input, execute: async () => "shipped" }) };
const steps = version === "4" ? { maxSteps: 2 } : { stopWhen: ai.stepCountIs(2) };
const output = ai.Output.object({ schema: ai.jsonSchema(answer) });
const own = { a: { tools, ...steps }, b: { [version === "4" ? "experimental_output" : "output"]: output } };
const histories = { a: [], b: [] };

for (const [session, question, [score, comment]] of turns) {
  await trace.getTracer("shop").startActiveSpan("turn", { attributes: { "session.id": session } }, async (span) => {
    const messages = histories[session];
    messages.push({ role: "user", content: question });
    const settings = { temperature, experimental_telemetry: { isEnabled: true }, ...own[session] };
    const result = await ai.generateText({ model, system, messages: [...messages], ...settings });
    messages.push(...(result.responseMessages ?? result.response.messages));
    span.addEvent("gen_ai.evaluation.result", {
      "gen_ai.evaluation.name": "thumb",
      "gen_ai.evaluation.score.value": score,
      "gen_ai.evaluation.explanation": comment,
    });
    span.end();
  });
}
await provider.shutdown();
