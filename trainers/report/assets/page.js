// Fills the page from the JSON that page.cpp wrote into it.

const metrics = [
  { tag: "train/loss", title: "Training loss", format: formatLoss },
  { tag: "val/loss", title: "Validation loss", format: formatLoss },
  { tag: "train/grad_norm", title: "Gradient norm", format: formatNumber },
  { tag: "train/lr", title: "Learning rate", format: formatNumber, fromZero: true },
  { tag: "perf/tokens_per_sec", title: "Tokens per second", format: formatNumber, fromZero: true },
  { tag: "moe/max_load", title: "Peak expert load (1 is even)", format: formatNumber },
];

function unpack([first, mean, last = first, low = mean, high = mean, highStep = first, notFinite = +(mean === null)]) {
  return { first, mean, last, low, high, highStep, notFinite };
}

/** The eight colours come round again with dashes. */
function prepare(run, index) {
  const curves = Object.fromEntries(Object.entries(run.curves).map(([tag, spans]) => [tag, spans.map(unpack)]));
  const dashes = ["none", "6 3", "2 2", "9 2 2 2"][Math.floor(index / 8) % 4];
  return { ...run, curves, dashes, style: `color: var(--run-${index % 8})`, shown: true };
}

function fillTable(table, headings, rows) {
  table.append(html("tr", {}, ...headings.map((heading) => html("th", { scope: "col" }, heading))));
  const cell = (content, i) => html("td", { "data-heading": headings[i + 1].textContent ?? headings[i + 1] }, content);
  for (const [name, ...contents] of rows) {
    table.append(html("tr", {}, html("th", { scope: "row" }, name), ...contents.map(cell)));
  }
}

function showCharts(runs) {
  const logged = metrics.filter(({ tag }) => runs.some((run) => tag in run.curves));
  const charts = logged.map((metric) => new Chart(metric, runs));
  byId("charts").append(...charts.map((chart) => chart.figure));
  if (charts.length === 0) byId("charts").append(html("p", {}, "No step has been logged yet."));
  for (const run of runs) {
    const box = html("input", { type: "checkbox", checked: "" });
    box.onchange = () => {
      run.shown = box.checked;
      for (const chart of charts) chart.draw();
    };
    byId("legend").append(html("label", {}, box, runLabel(run)));
  }
  const spans = runs.flatMap((run) => Object.values(run.curves).flat());
  byId("note-spans").hidden = !spans.some((span) => span.first < span.last);
  byId("note-not-finite").hidden = !spans.some((span) => span.notFinite > 0);
}

function showFigures(runs) {
  const latest = (tag, format = formatNumber) => (run) => {
    if (tag in run.latest) return run.latest[tag] === null ? "not finite" : format(run.latest[tag]);
  };
  const bestValidation = (run) => {
    const best = smallest(extremesOf(run.curves["val/loss"] ?? []));
    if (Number.isFinite(best)) return formatLoss(best);
  };
  const memory = (gib) => (gib >= 1 ? `${gib.toFixed(1)} GiB` : `${Number((1024 * gib).toPrecision(3))} MiB`);
  const columns = Object.entries({
    Step: (run) => formatStep(run.step),
    Tokens: latest("tokens"),
    Loss: latest("train/loss", formatLoss),
    "Val. loss": latest("val/loss", formatLoss),
    "Best val. loss": bestValidation,
    "Grad. norm": latest("train/grad_norm"),
    "Tokens/s": latest("perf/tokens_per_sec"),
    MFU: latest("perf/mfu", (share) => `${(100 * share).toFixed(1)}%`),
    "Peak memory": latest("mem/peak_gib", memory),
    "Expert load": latest("moe/max_load"),
  }).filter(([, cell]) => runs.some(cell));
  const rows = runs.map((run) => [runLabel(run), ...columns.map(([, cell]) => cell(run) ?? "–")]);
  fillTable(byId("figures"), ["Run", ...columns.map(([heading]) => heading)], rows);
}

function showDifferences(runs, differences) {
  const cell = (value, i) => value ?? (runs[i].has_config ? "–" : "no config.yaml");
  const wrapped = (text) => html("div", {}, text);
  const rows = Object.entries(differences).map(([key, values]) => [key, ...values.map(cell)].map(wrapped));
  fillTable(byId("differences"), ["Key", ...runs.map(runLabel)], rows);
  byId("config").hidden = runs.filter((run) => run.has_config).length < 2;
  byId("note-same").hidden = rows.length > 0;
  byId("differences").parentElement.hidden = rows.length === 0;
}

const data = JSON.parse(byId("data").textContent);
const allRuns = data.runs.map(prepare);
document.title = `${allRuns.map((run) => run.name).join(", ")} | ${document.title}`;
showCharts(allRuns);
showFigures(allRuns);
showDifferences(allRuns, data.differences);
