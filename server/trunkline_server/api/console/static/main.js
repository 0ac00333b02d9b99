// Polls the server, and hands what it says to the parts of the page.

import { drawChart, linearScale, logScale } from "./chart.js";
import { showModels } from "./models.js";
import { byId, count, duration, element, hasKey, numberCell, rememberKey, request } from "./page.js";
import { HISTORY_SECONDS, Traffic } from "./traffic.js";
import { offerModels, pickModel } from "./trial.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;
const COLORS = 6;
const main = document.querySelector("main");
const traffic = new Traffic();

function showStatus(text, tone, problem = "") {
  Object.assign(byId("status"), { textContent: text, className: `badge ${tone}` });
  Object.assign(byId("problem"), { textContent: problem, hidden: !problem });
  main.classList.toggle("stale", Boolean(problem));
}

function statusOf({ live, ready, draining }) {
  if (!live) return ["Engine hung", "bad"];
  return draining ? ["Shutting down", "wait"] : ready ? ["Ready", "good"] : ["Not ready", "wait"];
}

function priorityRow({ priority, color }, totals) {
  const label = element("td", {}, element("span", { className: "swatch", style: { color } }), `Priority ${priority}`);
  const latencies = [0.5, 0.95].map((fraction) => duration(totals.percentile(fraction)));
  const rest = [totals.queued, totals.preemptions, totals.refusals, totals.missed_deadlines].map(count);
  return element("tr", {}, label, ...[count(totals.requests), ...latencies, ...rest].map(numberCell));
}

function showTraffic(window) {
  const priorities = [...window.priorities.keys()].sort(new Intl.Collator("en", { numeric: true }).compare);
  const levels = priorities.map((priority, i) => ({ priority, color: `var(--priority-${i % COLORS})` }));
  const series = (read) =>
    levels.map(({ priority, color }) => ({
      color,
      points: traffic.history.map((past) => [window.time - past.time, read(past.priorities.get(priority))]),
    }));
  const watched = window.time - (traffic.history[0]?.time ?? window.time);
  const seconds = [30, 60].find((span) => watched <= span) ?? HISTORY_SECONDS;
  drawChart(byId("throughput"), series((totals) => totals?.requests ?? 0), seconds, linearScale, count);
  drawChart(byId("latency"), series((totals) => totals?.percentile(0.95) ?? null), seconds, logScale, duration);

  const rows = levels.map((level) => priorityRow(level, window.priorities.get(level.priority)));
  const idle = element("tr", {}, element("td", { colSpan: 8, className: "quiet" }, "No requests yet."));
  byId("priorities").replaceChildren(...(rows.length ? rows : [idle]));
  byId("figure-rate").textContent = count(window.all.requests);
  byId("figure-p95").textContent = duration(window.all.percentile(0.95));
  byId("figure-queued").textContent = count(window.all.queued);
}

async function refresh() {
  const reply = await request("console/state", { signal: AbortSignal.timeout(PATIENCE_MS) });
  const locked = reply.status === 401;
  byId("sign-in").hidden = !locked;
  if (locked) {
    main.hidden = true;
    byId("sign-in-note").textContent = hasKey() ? "The server does not know that key." : "This server needs a key. It is kept until this tab is closed.";
    return showStatus("Locked", "");
  }
  const state = await reply.json();
  if (!reply.ok) return showStatus("Refused", "bad", state.error);
  main.hidden = false;
  byId("version").textContent = state.version;
  showStatus(...statusOf(state));
  const window = traffic.observe(state);
  showTraffic(window);
  showModels(state, window, pickModel);
  offerModels(state.models);
}

async function poll() {
  // A refused key is not tried again and again: that would fill the access log.
  if (!document.hidden && byId("sign-in").hidden) {
    await refresh().catch((error) => showStatus("Unreachable", "bad", `Cannot reach the server (${error.message}). Trying again.`));
  }
  setTimeout(poll, POLL_MS);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  rememberKey(byId("key").value.trim());
  byId("sign-in").reset();
  byId("sign-in").hidden = true;
});
poll();
