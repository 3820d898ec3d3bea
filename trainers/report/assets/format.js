// Elements, numbers and the ticks of axes. Users' text enters the page only as text nodes, through `append`.

function filled(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, ...rest) => filled(document.createElement(tag), ...rest);
const svg = (tag, ...rest) => filled(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);
const byId = (id) => document.getElementById(id);

/** A run's name after a sample of its line. */
function runLabel(run) {
  const sample = svg("path", { class: "line", d: "M0 4H20", "stroke-dasharray": run.dashes });
  return html("span", { class: "run" }, svg("svg", { width: 20, height: 8, style: run.style }, sample), run.name);
}

const formatStep = (step) => step.toLocaleString("en-US");

/** Such as 2.5, 3e-4, 323k or 1.2B. */
function formatNumber(value, digits = 4, exponentBelow = 0.01) {
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  if (size !== 0 && (size < exponentBelow || size >= 1e15)) return rounded.toExponential();
  const [unit, suffix] = [[1e12, "T"], [1e9, "B"], [1e6, "M"], [1e3, "k"]].find(([from]) => size >= from) ?? [1, ""];
  return Number((rounded / unit).toPrecision(digits)) + suffix;
}
const formatLoss = (value) => (Math.abs(value) < 1000 ? value.toFixed(4) : formatNumber(value));

/** Round numbers from `low` to `high`, at most about `count` of them. */
function linearTicks(low, high, count, smallestGap = 0) {
  const least = Math.max((high - low) / count, smallestGap);
  const power = 10 ** Math.floor(Math.log10(least));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function logTicks(low, high, count) {
  const decades = Math.log10(high) - Math.log10(low);
  if (decades < 1) return linearTicks(low, high, count);
  const powers = linearTicks(Math.log10(low) - 1, Math.log10(high), count + 1, 1).map((exponent) => 10 ** exponent);
  const factors = decades < 2.5 ? [1, 2, 5] : [1];
  return powers.flatMap((power) => factors.map((factor) => factor * power)).filter((at) => at >= low && at <= high);
}
