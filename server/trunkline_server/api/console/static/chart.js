// A line chart of the recent past. A series is a colour and a list of [seconds ago, value or null].

const MARGIN = { left: 50, right: 4, top: 10, bottom: 22 };

export function linearScale(values) {
  const top = Math.max(1, ...values);
  const unit = 10 ** Math.floor(Math.log10(top / 3));
  const step = unit * [1, 2, 5, 10].find((factor) => 3 * factor * unit >= top);
  const steps = Math.ceil(top / step);
  return { ticks: Array.from({ length: steps + 1 }, (_, i) => i * step), height: (value) => value / (steps * step) };
}

export function logScale(values) {
  const powers = values.length ? values.map(Math.log10) : [-3, -1];
  const low = Math.floor(Math.min(...powers));
  const span = Math.max(Math.ceil(Math.max(...powers)) - low, 1);
  return { ticks: Array.from({ length: span + 1 }, (_, i) => 10 ** (low + i)), height: (value) => (Math.log10(value) - low) / span };
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

export function drawChart(svg, series, seconds, makeScale, format) {
  const { width, height } = svg.getBoundingClientRect();
  const scale = makeScale(series.flatMap(({ points }) => points.map(([, value]) => value).filter((value) => value !== null)));
  const x = (ago) => width - MARGIN.right - (ago / seconds) * (width - MARGIN.left - MARGIN.right);
  const y = (value) => height - MARGIN.bottom - scale.height(value) * (height - MARGIN.top - MARGIN.bottom);

  const grid = scale.ticks.flatMap((tick) => [
    shape("line", { x1: x(seconds), x2: x(0), y1: y(tick), y2: y(tick) }),
    shape("text", { x: MARGIN.left - 8, y: y(tick) + 4, "text-anchor": "end" }, format(tick)),
  ]);
  const times = [[seconds, "start"], [seconds / 2, "middle"], [0, "end"]].map(([ago, anchor]) =>
    shape("text", { x: x(ago), y: height - 5, "text-anchor": anchor }, ago ? `${ago} s ago` : "now"),
  );
  const lines = series.map(({ color, points }) => {
    const moves = points.map(([ago, value], i) => {
      if (value === null) return "";
      return i && points[i - 1][1] !== null ? `L${x(ago)} ${y(value)}` : `M${x(ago)} ${y(value)}h0`;
    });
    const path = shape("path", { d: moves.join("") });
    path.style.stroke = color;
    return path;
  });
  svg.replaceChildren(...grid, ...times, ...lines);
}
