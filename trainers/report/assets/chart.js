// One metric of all runs: axes, curves, and the values under the pointer.

const middleOf = (span) => (span.first + span.last) / 2;
const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const nearest = (spans, distance) => spans.reduce((a, b) => (distance(b) < distance(a) ? b : a));
const extremesOf = (spans) => spans.flatMap((span) => (span.mean === null ? [] : [span.low, span.high]));

/** Whether a few large values would flatten the rest on a linear axis. */
function wantsLogAxis(spans) {
  const values = extremesOf(spans).sort((a, b) => a - b);
  return values[0] > 0 && values.at(-1) > 10 * values[values.length >> 1];
}

/** Maps values to the pixels from `bottom` to `top`, with a little room at both ends. */
function valueAxis(values, { log, fromZero }, bottom, top) {
  const [warp, unwarp] = log ? [Math.log10, (power) => 10 ** power] : [Number, Number];
  const warped = values.map(warp).filter(Number.isFinite);
  if (warped.length === 0) return { ticks: [], labels: [], at: () => bottom };
  const [least, most] = [smallest(warped), largest(warped)];
  const room = 0.05 * (most - least || Math.abs(most) || 1);
  const [low, high] = fromZero && !log && least >= 0 ? [0, 1.05 * most || 1] : [least - room, most + room];
  const ticks = (log ? logTicks : linearTicks)(unwarp(low), unwarp(high), 7);
  // Evenly spaced labels read best in one notation.
  const exponentBelow = !log && ticks.at(-1) >= 0.01 ? 0 : 0.01;
  return {
    ticks,
    labels: ticks.map((tick) => formatNumber(tick, 7, exponentBelow)),
    at: (value) => (log && value <= 0 ? bottom : bottom + ((warp(value) - low) / (high - low)) * (top - bottom)),
  };
}

/** The stretches between spans that have no finite value. */
function unbrokenParts(spans) {
  const parts = [[]];
  for (const span of spans) {
    if (span.mean === null) parts.push([]);
    else parts.at(-1).push(span);
  }
  return parts.filter((part) => part.length > 0);
}

function describeSpan(span, format) {
  if (span.first === span.last) return `step ${formatStep(span.first)}`;
  const lines = [`mean of steps ${formatStep(span.first)} to ${formatStep(span.last)}`];
  if (span.mean !== null) {
    lines.push(`low ${format(span.low)}, high ${format(span.high)} at ${formatStep(span.highStep)}`);
  }
  if (span.notFinite > 0) lines.push(`${formatStep(span.notFinite)} not finite`);
  return lines.join("\n");
}

class Chart {
  constructor(metric, runs) {
    this.metric = metric;
    this.runs = runs;
    this.log = html("input", { type: "checkbox" });
    this.log.checked = !metric.fromZero && wantsLogAxis(runs.flatMap((run) => this.spansOf(run)));
    this.plot = svg("svg", { role: "img", "aria-label": `${metric.title} by step` });
    this.cursor = svg("g");
    const caption = html("figcaption", {}, metric.title, html("label", {}, this.log, "log scale"));
    this.figure = html("figure", {}, caption, this.plot);

    this.log.onchange = () => this.draw();
    this.plot.onpointermove = this.plot.onpointerdown = (event) => this.hover(event);
    // A finger leaves as soon as it lifts, which is when its values can first be read.
    this.plot.onpointerleave = (event) => event.pointerType === "touch" || this.unhover();
    for (const type of ["scroll", "pointerdown"]) addEventListener(type, () => this.unhover(), true);
    new ResizeObserver(() => this.draw()).observe(this.figure);
  }

  spansOf(run) {
    return run.curves[this.metric.tag] ?? [];
  }

  draw() {
    const { width, height } = this.plot.getBoundingClientRect();
    const shown = this.runs.filter((run) => run.shown);
    const values = extremesOf(shown.flatMap((run) => this.spansOf(run)));
    [this.top, this.bottom] = [22, height - 40];
    const axis = valueAxis(values, { ...this.metric, log: this.log.checked }, this.bottom, this.top);
    const [left, right] = [14 + 7.5 * Math.max(4, ...axis.labels.map((label) => label.length)), width - 16];
    const lastStep = Math.max(1, largest(shown.map((run) => run.step)));
    this.x = (step) => left + (step / lastStep) * (right - left);
    this.y = axis.at;

    const valueTicks = axis.ticks.flatMap((tick, i) => [
      svg("path", { class: "grid", d: `M${left} ${this.y(tick)}H${right}` }),
      svg("text", { x: left - 8, y: this.y(tick) + 4, "text-anchor": "end" }, axis.labels[i]),
    ]);
    const stepTicks = linearTicks(0, lastStep, (right - left) / 55, 1).flatMap((tick) => [
      svg("path", { class: "grid", d: `M${this.x(tick)} ${this.top}V${this.bottom + 4}` }),
      svg("text", { x: this.x(tick), y: this.bottom + 18, "text-anchor": "middle" }, formatNumber(tick)),
    ]);
    const title = svg("text", { x: (left + right) / 2, y: height - 5, "text-anchor": "middle" }, "step");
    this.plot.replaceChildren(...valueTicks, ...stepTicks, title, ...shown.map((run) => this.curve(run)), this.cursor);
  }

  dot(span, r) {
    return svg("circle", { class: "dot", cx: this.x(middleOf(span)), cy: this.y(span.mean), r });
  }

  curve(run) {
    const spans = this.spansOf(run);
    const trace = (part, key) => part.map((span) => `${this.x(middleOf(span))} ${this.y(span[key])}`).join("L");
    const group = svg("g", { style: run.style });
    for (const part of unbrokenParts(spans)) {
      if (part[0].first < part[0].last) {
        const outline = `M${trace(part, "high")}L${trace([...part].reverse(), "low")}Z`;
        group.append(svg("path", { class: "band", d: outline }));
      }
      group.append(svg("path", { class: "line", d: `M${trace(part, "mean")}`, "stroke-dasharray": run.dashes }));
      if (part.length === 1 || spans.length <= 20) group.append(...part.map((span) => this.dot(span, 2.5)));
    }
    const cross = (span) => (span.notFinite > 0 ? `M${this.x(middleOf(span)) - 3} 10l6 6m0 -6l-6 6` : "");
    group.append(svg("path", { class: "line", d: spans.map(cross).join("") }));
    return group;
  }

  /** Height counts a little, so that a spike or a cross one pixel wide can be pointed at. */
  spanAt({ clientX, clientY }, spans) {
    const { left, top } = this.plot.getBoundingClientRect();
    return nearest(spans, (span) => {
      const above = (span.notFinite > 0 ? 0 : this.y(span.high)) - (clientY - top);
      return Math.abs(this.x(middleOf(span)) - (clientX - left)) + Math.min(Math.max(above, 0) / 8, 5);
    });
  }

  hover(event) {
    const runs = this.runs.filter((run) => run.shown && this.spansOf(run).length > 0);
    if (runs.length === 0) return;
    const closest = this.spanAt(event, runs.flatMap((run) => this.spansOf(run)));
    const distance = (span) => Math.abs(middleOf(span) - middleOf(closest));
    const hits = runs
      .filter((run) => run.step >= closest.first)
      .map((run) => ({ run, span: nearest(this.spansOf(run), distance) }));

    const dots = hits
      .filter(({ span }) => span.mean !== null)
      .map(({ run, span }) => filled(this.dot(span, 4), { style: run.style }));
    const rule = svg("path", { class: "cursor", d: `M${this.x(middleOf(closest))} ${this.top}V${this.bottom}` });
    this.cursor.replaceChildren(rule, ...dots);

    const { format } = this.metric;
    const rows = hits.map(({ run, span }) => {
      const cells = [runLabel(run), span.mean === null ? "not finite" : format(span.mean), describeSpan(span, format)];
      return html("tr", {}, ...cells.map((cell) => html("td", {}, cell)));
    });
    showTooltip(html("table", {}, ...rows), event);
  }

  unhover() {
    this.cursor.replaceChildren();
    byId("tooltip").hidden = true;
  }
}

/** Beside the pointer, and always inside the window. */
function showTooltip(content, { clientX, clientY }) {
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(content);
  tooltip.hidden = false;
  const left = Math.min(clientX + 14, document.documentElement.clientWidth - tooltip.offsetWidth - 8);
  const above = clientY - tooltip.offsetHeight - 14;
  tooltip.style.left = `${Math.max(left, 8)}px`;
  tooltip.style.top = `${above >= 8 ? above : clientY + 18}px`;
}
