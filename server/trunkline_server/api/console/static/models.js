// The table of models, drawn as a railway map: each set of shared weights is a line, and its users are the stops.

import { byId, count, duration, element, numberCell, size } from "./page.js";
import { modelKey } from "./traffic.js";

const LINES = 6; // smaller sets still show in the bars
const NOTABLE = 0.001; // of each user's weights
const RAIL_WIDTH = 13;
const STATES = { READY: ["Ready", "good"], LOADING: ["Loading", "wait"] };
const RESTING = ["unloaded", "loads on first use"];

const sum = (parts) => parts.reduce((total, part) => total + part.bytes, 0);
const keyOf = (model) => modelKey(model.name, model.version);

let drawn = "";
let liveCells = new Map();

export function showModels(state, window, onPick) {
  // Drawing again only on a change keeps the reader's selection and focus.
  const picture = JSON.stringify([state.models, state.weights]);
  if (picture !== drawn) draw(state, onPick);
  drawn = picture;
  for (const [key, [rate, p95]] of liveCells) {
    const totals = window.models.get(key);
    rate.textContent = count(totals?.requests ?? 0);
    p95.textContent = duration(totals?.percentile(0.95) ?? null);
  }
}

// Unrelated models often have a few constants in common. Those count in the totals, but get no colour or line.
function findTrunks(sets) {
  const totals = new Map();
  for (const { users, bytes } of sets) for (const user of users) totals.set(user, (totals.get(user) ?? 0) + bytes);
  const matters = ({ users, bytes }) => users.length > 1 && users.every((user) => bytes >= NOTABLE * totals.get(user));
  return { totals, trunks: sets.filter(matters).map((set, i) => ({ ...set, color: `var(--shared-${i % LINES})` })) };
}

const withRest = (parts, total) => (total > sum(parts) ? [...parts, { bytes: total - sum(parts), color: "var(--own)" }] : parts);

function draw(state, onPick) {
  const sets = state.weights.filter(({ bytes }) => bytes).map(({ models, bytes }) => ({
    users: models.map(([name, version]) => modelKey(name, version)),
    names: models.map(([name]) => name),
    bytes,
  }));
  const { totals, trunks } = findTrunks(sets);

  // Relatives stand together, so that lines stay short.
  const firstTrunk = (model) => [...trunks.map(({ users }) => users.includes(keyOf(model))), true].indexOf(true);
  const models = state.models.toSorted((a, b) => firstTrunk(a) - firstTrunk(b));
  const order = models.map(keyOf);
  for (const trunk of trunks) trunk.rows = trunk.users.map((user) => order.indexOf(user)).filter((row) => row >= 0);
  const lines = trunks.filter(({ rows }) => rows.length > 1).slice(0, LINES);
  const partsOf = (row) => {
    const used = trunks.filter(({ rows }) => rows.includes(row));
    return withRest(used.map((trunk) => ({ ...trunk, again: row > Math.min(...trunk.rows) })), totals.get(order[row]) ?? 0);
  };

  const largest = Math.max(1, ...totals.values());
  liveCells = new Map();
  const rows = models.map((model, row) => modelRow(model, rails(lines, row), partsOf(row), largest, onPick));
  const none = "None yet. A repository holds NAME.onnx, NAME/model.onnx or NAME/VERSION/model.onnx.";
  byId("models").replaceChildren(...(rows.length ? rows : [element("tr", {}, element("td", { colSpan: 7, className: "quiet" }, none))]));
  showMemory(trunks, sum(sets), [...totals.values()].reduce((a, b) => a + b, 0));
  const ready = state.models.filter((model) => model.state === "READY").length;
  byId("figure-models").textContent = `${ready} of ${state.models.length}`;
}

function showMemory(trunks, heldBytes, apartBytes) {
  const held = withRest(trunks, heldBytes);
  const copies = trunks.map((trunk) => ({ ...trunk, bytes: trunk.bytes * (trunk.users.length - 1), again: true }));
  const line = (label, parts, bytes) => [
    element("span", { className: "quiet" }, label),
    bar(parts, apartBytes),
    element("span", { className: "number" }, size(bytes)),
  ];
  byId("memory").replaceChildren(...line("If loaded apart", [...held, ...copies], apartBytes), ...line("In memory", held, heldBytes));
  byId("figure-saved").textContent = size(apartBytes - heldBytes);
}

function bar(parts, whole) {
  const segments = parts.map(({ bytes, color, again, names = [] }) => {
    const users = names.length ? `shared by ${names.join(", ")}` : "other weights";
    return element("span", {
      className: again ? "again" : "",
      title: `${size(bytes)}, ${users}${again ? "; takes no more memory" : ""}`,
      style: { color, width: `${(100 * bytes) / whole}%` },
    });
  });
  return element("div", { className: "bar" }, ...segments);
}

function rails(lines, row) {
  const pieces = lines.flatMap(({ rows, color }, i) => {
    const [first, last] = [Math.min(...rows), Math.max(...rows)];
    if (row < first || row > last) return [];
    const kinds = { rail: true, first: row === first, last: row === last, stop: rows.includes(row) };
    const className = Object.keys(kinds).filter((kind) => kinds[kind]).join(" ");
    return element("span", { className, style: { color, left: `${i * RAIL_WIDTH}px` } });
  });
  const width = `${lines.length * RAIL_WIDTH + 6}px`;
  return element("td", { className: "rails", style: { width, minWidth: width, padding: 0 } }, ...pieces);
}

function modelRow(model, railCell, parts, largest, onPick) {
  const resting = RESTING.includes(model.reason);
  const [state, tone] = STATES[model.state] ?? (resting ? ["Not loaded", ""] : ["Unavailable", "bad"]);
  const ready = model.state === "READY";
  const name = ready ? element("button", { type: "button", title: "Try it", onclick: () => onPick(keyOf(model)) }, model.name) : model.name;
  const detail = [model.version && `v${model.version}`, model.ensemble && "ensemble"].filter(Boolean).join(" · ");
  const title = element("td", { className: "name" }, name, " ", element("small", {}, detail));
  const cells = [railCell, title, element("td", {}, element("span", { className: `badge ${tone}` }, state))];
  if (!ready) return element("tr", {}, ...cells, element("td", { colSpan: 4, className: "note quiet" }, model.reason));

  if (model.unbatched_because) title.append(element("small", { title: model.unbatched_because }, " · not batched"));
  for (const note of [model.reason, ...model.warnings].filter(Boolean)) title.append(element("div", { className: "note wait" }, note));
  const live = [numberCell(), numberCell()];
  liveCells.set(keyOf(model), live);
  return element("tr", {}, ...cells, element("td", { className: "weights" }, bar(parts, largest)), numberCell(size(sum(parts))), ...live);
}
