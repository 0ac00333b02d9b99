// Rates and percentiles, from the differences between the server's cumulative counts.

export const HISTORY_SECONDS = 120;
const WINDOW_SECONDS = 5;
const COUNTERS = ["requests", "preemptions", "refusals", "missed_deadlines"];

export const modelKey = (name, version) => JSON.stringify([name, version]);

class Totals {
  constructor(bounds) {
    this.bounds = bounds;
    this.buckets = new Array(bounds.length + 1).fill(0);
    for (const name of [...COUNTERS, "queued"]) this[name] = 0;
  }

  add(level, weight = 1) {
    for (const name of COUNTERS) this[name] += weight * level[name];
    (level.buckets ?? level.latency_counts).forEach((n, i) => (this.buckets[i] += weight * n));
    if (weight > 0) this.queued += level.queued;
  }

  // As Prometheus estimates it: evenly spread within the bucket.
  percentile(fraction) {
    let rest = fraction * this.buckets.reduce((a, b) => a + b);
    for (const [i, n] of this.buckets.entries()) {
      const low = this.bounds[i - 1] ?? 0;
      if (n > 0 && rest <= n) return low + (((this.bounds[i] ?? low) - low) * rest) / n;
      rest -= n;
    }
    return null;
  }
}

function totalsIn(map, key, bounds) {
  return map.get(key) ?? map.set(key, new Totals(bounds)).get(key);
}

export class Traffic {
  #snapshots = [];
  history = [];

  // Returns the latest window: its counters are rates a second, and `queued` is as of now.
  observe({ time, levels, latency_bounds: bounds }) {
    if (time < this.#snapshots.at(-1)?.time) [this.#snapshots, this.history] = [[], []]; // another machine
    const series = new Map();
    // Several workers may each report one series.
    for (const level of levels) {
      totalsIn(series, JSON.stringify([level.model, level.version, level.priority]), bounds).add(level);
    }
    this.#snapshots.push({ time, series });
    while (this.#snapshots.length > 2 && time - this.#snapshots[1].time >= WINDOW_SECONDS) this.#snapshots.shift();

    const [earlier] = this.#snapshots;
    const window = { time, all: new Totals(bounds), priorities: new Map(), models: new Map() };
    for (const [key, now] of series) {
      const [model, version, priority] = JSON.parse(key);
      const change = new Totals(bounds);
      change.add(now);
      const before = earlier.series.get(key);
      if (before) change.add(before, -1);
      if (COUNTERS.some((name) => change[name] < 0)) continue; // the model was loaded anew, or a worker was replaced
      const groups = [totalsIn(window.priorities, priority, bounds), totalsIn(window.models, modelKey(model, version), bounds)];
      for (const totals of [window.all, ...groups]) totals.add(change);
    }
    for (const totals of [window.all, ...window.priorities.values(), ...window.models.values()]) {
      for (const name of COUNTERS) totals[name] /= time - earlier.time || 1;
    }
    if (time > earlier.time) this.history = [...this.history, window].filter((each) => time - each.time <= HISTORY_SECONDS);
    return window;
  }
}
