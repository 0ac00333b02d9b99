// The form that sends one request.

import { byId, duration, element, request } from "./page.js";
import { modelKey } from "./traffic.js";

const LONGEST_SHOWN = 64; // values of one output
const [choice, editor, verdict, output, button] = ["model", "body", "verdict", "reply", "send"].map((part) => byId(`trial-${part}`));

let offered = "";

// JavaScript's numbers cannot hold every 64-bit integer, so long ones are carried as they were written.
const parse = (text) => JSON.parse(text, (_, value, { source = "" } = {}) => (/^-?\d{16,}$/.test(source) ? JSON.rawJSON(source) : value));

// Indented as far as the tensors, and with each list of values on one line.
function format(value, indent = "") {
  const isBranch = (each) => each !== null && typeof each === "object" && !JSON.isRawJSON?.(each);
  if (!isBranch(value)) return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map((each) => format(each, indent)).join(", ")}]`;
  const fields = Object.entries(value).map(([key, each]) => `${indent}  ${JSON.stringify(key)}: ${format(each, `${indent}  `)}`);
  return `{\n${fields.join(",\n")}\n${indent}}`;
}

function report(text, tone = "quiet", reply = "") {
  Object.assign(verdict, { textContent: text, className: tone });
  Object.assign(output, { textContent: reply, hidden: !reply });
}

export function offerModels(models) {
  const usable = models.filter(({ state, reason }) => state === "READY" || reason === "loads on first use");
  const options = usable.map(({ name, version = "" }) => [modelKey(name, version), version ? `${name}  v${version}` : name]);
  if (JSON.stringify(options) === offered) return;
  offered = JSON.stringify(options);
  const before = choice.value;
  choice.replaceChildren(...options.map(([value, label]) => element("option", { value }, label)));
  button.disabled = !options.length;
  // Opening the page must not load a model, so only one that is ready is picked unasked.
  const ready = usable.filter(({ state }) => state === "READY");
  const chosen = before && ready.find(({ name }) => name === JSON.parse(before)[0]);
  if (options.some(([value]) => value === before)) choice.value = before;
  else if (chosen) choice.value = modelKey(chosen.name, chosen.version);
  else if (ready.length) pickModel(modelKey(ready[0].name, ready[0].version));
  else choice.selectedIndex = -1;
}

export async function pickModel(key) {
  choice.value = key;
  editor.value = "";
  const [model, version] = JSON.parse(key);
  const reply = await request(`console/example?${new URLSearchParams({ model, version })}`);
  const example = await reply.json();
  if (JSON.parse(choice.value || "[]")[0] !== model) return;
  if (!reply.ok) return report(`Status ${reply.status}`, "bad", example.error);
  editor.value = format(example);
  report("Edit the request, and send it with Ctrl+Enter.");
}

async function send() {
  const [model, version] = JSON.parse(choice.value);
  const body = parse(editor.value);
  if (byId("trial-priority").value) body.parameters = { ...body.parameters, priority: byId("trial-priority").valueAsNumber };
  const path = `v2/models/${encodeURIComponent(model)}${version && `/versions/${version}`}/infer`;
  const began = performance.now();
  const reply = await request(path, { method: "POST", body: JSON.stringify(body) });
  const text = await reply.text();
  const summary = `Status ${reply.status} in ${duration((performance.now() - began) / 1000)}`;
  if (!reply.ok) return report(summary, "bad", JSON.parse(text).error);
  const { outputs } = parse(text);
  for (const { data } of outputs) {
    if (data.length > LONGEST_SHOWN) data.splice(LONGEST_SHOWN, Infinity, `… and ${data.length - LONGEST_SHOWN} more`);
  }
  report(summary, "good", format(outputs));
}

choice.addEventListener("change", () => pickModel(choice.value));
editor.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) button.click();
});
byId("trial").addEventListener("submit", async (event) => {
  event.preventDefault();
  button.disabled = true;
  await send().catch((error) => report("Failed", "bad", error.message));
  button.disabled = false;
});
