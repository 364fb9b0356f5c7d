// Draws metrics with Plotly. charts.js decides which. `runs`, `make` and `find` come from dom.js.
// A "key" is a metric's full name, such as "policy/reward". A "trace" is Plotly's word for one line or one set of bars.

const COLOURS = ["#2f6fdb", "#e07b18", "#1f9d6b", "#c23f7a", "#8358d6", "#9a8a16", "#159bb3", "#7d8594"];
const DASHES = ["solid", "dot", "dash", "dashdot"];
const TRANSPARENT = "#0000";
const FEW_POINTS = 12; // A curve with fewer points gets a marker on each.
const FEW_STEPS = 6; // An axis that ends by this step gets a tick at each step, as Plotly would put some in between.

// Returns the keys of all metrics that any run has in the stage.
function keysOf(stage) {
  const keys = runs.flatMap((run) => Object.keys(run.series[stage]));
  return [...new Set(keys)];
}

// Returns the stage's keys that match the regular expression as a whole.
function keysMatching(pattern, stage = "rl") {
  const wholeKey = new RegExp(`^(${pattern})$`);
  return keysOf(stage).filter((key) => wholeKey.test(key));
}

// Returns the part of a key before its first slash, which is mostly the name of a model.
function prefixOf(key) {
  return key.split("/")[0];
}

// Plotly reads some tags in a label, so a name from a run must be escaped.
function escapeLabel(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// Returns a trace for each key in each run that has it. `nameOf(key)` gives a metric's name in the legend.
// With one run, the colour tells the metric. With several, the colour tells the run, and the dashes tell the metric.
function lineTraces(keys, stage, nameOf) {
  const traces = [];
  for (const [runIndex, run] of runs.entries()) {
    for (const [keyIndex, key] of keys.entries()) {
      if (!run.series[stage][key]) continue;
      const [steps, values] = run.series[stage][key];
      const [, standardErrors] = run.series[stage][`${key}_stderr`] ?? [];

      let name = nameOf(key);
      let color = COLOURS[keyIndex % COLOURS.length];
      let dash = DASHES[0];
      if (isComparison) {
        name = keys.length > 1 ? `${run.name}: ${name}` : run.name;
        color = COLOURS[runIndex % COLOURS.length];
        dash = DASHES[keyIndex % DASHES.length];
      }
      const hasMarkers = steps.length < FEW_POINTS || key.startsWith("eval/");
      traces.push({
        x: steps,
        y: values,
        name: escapeLabel(name),
        mode: hasMarkers ? "lines+markers" : "lines",
        line: { color, width: 1.8, dash },
        marker: { size: 5 },
        error_y: { visible: standardErrors?.length === values.length, array: standardErrors ?? [], thickness: 1.2 },
      });
    }
  }
  return traces;
}

// Returns Plotly's layout for a figure in the element `area`: the page's own style, with `overrides` over it.
function layoutFor(area, traces, overrides) {
  const axis = { gridcolor: "#8883", zerolinecolor: "#8886", automargin: true };
  const hasFewSteps = traces.every((trace) => trace.x.at(-1) <= FEW_STEPS);
  const ticks = hasFewSteps ? { dtick: 1 } : {};
  // These two colours are read from the page, so that they follow its light or dark theme.
  const faintColour = getComputedStyle(find("#written")).color;
  const cardColour = getComputedStyle(area.parentNode).backgroundColor;
  return {
    margin: { l: 38, r: 8, t: 6, b: 24 },
    paper_bgcolor: TRANSPARENT,
    plot_bgcolor: TRANSPARENT,
    font: { family: "system-ui, sans-serif", size: 11, color: faintColour },
    hovermode: "x unified",
    hoverlabel: { bgcolor: cardColour, namelength: -1 },
    showlegend: traces.length > 1,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    ...overrides,
    xaxis: { ...axis, ...ticks, ...overrides.xaxis },
    yaxis: { ...axis, exponentformat: "e", ...overrides.yaxis },
  };
}

// A figure is drawn only when it is about to scroll into view.
const drawFunctionByArea = new Map();
const scrollObserver = new IntersectionObserver(drawVisibleFigures, { rootMargin: "100px" });

function drawVisibleFigures(entries) {
  for (const entry of entries) {
    if (!entry.isIntersecting) continue;
    scrollObserver.unobserve(entry.target);
    setTimeout(drawFunctionByArea.get(entry.target)); // One at a time, so that the page responds in between.
  }
}

// Appends a figure to `container`, unless there is no trace to draw.
function addFigure(container, title, traces, layout = {}, isWide = false) {
  if (traces.length === 0) return;
  const area = make("div");
  container.append(make(isWide ? "figure.wide" : "figure", make("figcaption", title), area));
  const config = { displayModeBar: false, responsive: true };
  drawFunctionByArea.set(area, () => Plotly.newPlot(area, traces, layoutFor(area, traces, layout), config));
  scrollObserver.observe(area);
}

// Appends a figure with a line for each of the keys, by step.
function addLineChart(container, title, keys, { stage = "rl", nameOf = prefixOf, layout, isWide } = {}) {
  addFigure(container, title, lineTraces(keys, stage, nameOf), layout, isWide);
}
