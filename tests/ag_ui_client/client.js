// Runs one AG-UI run for each JSON line on stdin, and prints the client's view after it.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const agents = new Map();
const warnings = [];
console.warn = (...parts) => warnings.push(parts.join(" "));
console.error = () => {};

for await (const line of createInterface({ input: process.stdin })) {
  const { url, token, threadId, text, isNewClient, ...parameters } = JSON.parse(line);
  if (isNewClient || !agents.has(threadId)) agents.set(threadId, new HttpAgent({ url, threadId }));
  const agent = agents.get(threadId);
  agent.url = url;
  agent.headers = { Authorization: `Bearer ${token}` };
  if (text) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: text });
  const events = [];
  const onEvent = ({ event }) => void events.push(event);
  const outcome = await agent.runAgent(parameters, { onEvent }).then(
    ({ result }) => ({ result }),
    (error) => ({ error: error.message }),
  );
  const { messages, state, pendingInterrupts: interrupts } = agent;
  const view = { ...outcome, events, messages, state, interrupts, warnings: warnings.splice(0) };
  console.log(JSON.stringify(view));
}
