// What every part of the page uses. Text only ever enters the page as text nodes.

const KEY = "trunkline-key";
const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });

export const byId = (id) => document.getElementById(id);

export function element(tag, { style = {}, ...properties } = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  Object.assign(node.style, style);
  node.append(...children);
  return node;
}

export const numberCell = (text = "") => element("td", { className: "number" }, text);

export const rememberKey = (key) => sessionStorage.setItem(KEY, key);
export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const keyHeader = () => (hasKey() ? { "x-api-key": sessionStorage.getItem(KEY) } : {});

// Paths are relative, so that the console also works under a proxy's prefix.
export function request(path, options = {}) {
  return fetch(path, { ...options, headers: keyHeader() });
}

export const count = (value) => compact.format(value < 100 ? Math.round(value * 10) / 10 : value);

export function duration(seconds) {
  if (seconds === null) return "–";
  const rounded = Number(seconds.toPrecision(2));
  const [scale, unit] = rounded < 1e-3 ? [1e6, "µs"] : rounded < 1 ? [1e3, "ms"] : [1, "s"];
  return `${compact.format(rounded * scale)} ${unit}`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
