// Fills in the page. This script comes last: dom.js has `runs` and the helpers, charts.js the `draw...` functions, and
// samples.js `showPairs` and `showGroups`.

const MINUTE_S = 60;
const HOUR_S = 3600;

function formatDuration(seconds) {
  if (seconds > 2 * HOUR_S) return countOf(formatNumber(seconds / HOUR_S), "hour");
  if (seconds > 2 * MINUTE_S) return countOf(formatNumber(seconds / MINUTE_S), "minute");
  return countOf(formatNumber(seconds), "second");
}

// Returns a paragraph with the held-out reward in the first and the last evaluation, or null if there was none.
function heldOutRewardElement(run) {
  const [steps, rewards] = rlCurve(run, "eval/reward");
  const [, standardErrors] = rlCurve(run, "eval/reward_stderr");
  if (rewards.length === 0) return null;

  function describeEvaluation(index) {
    const error = standardErrors.length > 0 ? ` ± ${formatNumber(standardErrors.at(index))}` : "";
    return `${formatNumber(rewards.at(index))}${error} at step ${steps.at(index)}`;
  }

  const first = rewards.length > 1 ? `${describeEvaluation(0)}, and ` : null;
  return make("p", "Held-out reward: ", first, make("b", describeEvaluation(-1)), ".");
}

function summaryElement(run) {
  const { task, profile, algo } = run.settings;
  const [steps, stepSeconds] = rlCurve(run, "time/step_s");
  const stepCount = countOf(steps.at(-1) ?? 0, "RL step");
  const duration = formatDuration(sum(stepSeconds));
  return make(
    "div",
    make("h1", run.name),
    make("p.faint", `Task ${task}, ${algo}, profile ${profile}: ${stepCount} in ${duration}.`),
    heldOutRewardElement(run),
  );
}

function showConcerns() {
  const list = find("#concerns");
  for (const run of runs) {
    for (const concern of run.concerns) {
      list.append(make("li.concern", isComparison ? `${run.name}: ${concern}` : concern));
    }
  }
  if (list.children.length === 0) list.append(make("li.faint", "No warnings."));
}

// Returns [dotted key, value as JSON] for each setting. So {batch: {prompts: 8}} gives ["batch.prompts", "8"].
function flattenSettings(value, path = "") {
  const isSection = value !== null && typeof value === "object" && !Array.isArray(value);
  if (!isSection) return [[path, JSON.stringify(value)]];
  return Object.entries(value).flatMap(([key, child]) => flattenSettings(child, path ? `${path}.${key}` : key));
}

// Fills the table with all settings of one run, or with those in which several runs differ.
function showSettings() {
  const settingsByRun = runs.map((run) => new Map(flattenSettings(run.settings)));
  const keys = new Set(settingsByRun.flatMap((settings) => [...settings.keys()]));
  find("#settings summary").textContent = isComparison ? "The settings that differ" : "All settings";
  find("#settings details").open = isComparison;

  const table = find("#settings table");
  table.append(make("tr", make("th"), runs.map((run) => make("th", run.name))));
  for (const key of keys) {
    const values = settingsByRun.map((settings) => settings.get(key));
    if (isComparison && values.every((value) => value === values[0])) continue;
    table.append(make("tr", make("td", key), values.map((value) => make("td", value ?? ""))));
  }
}

function chosenRun() {
  return runs[find("#run").selectedIndex];
}

function showSamples() {
  return Promise.all([showPairs(chosenRun()), showGroups(chosenRun())]);
}

// Sets up the menu that chooses whose samples are shown, and the form that filters them.
function setUpSampleControls() {
  const runMenu = find("#run");
  runMenu.append(...runs.map((run) => make("option", run.name)));
  runMenu.onchange = showSamples;
  find("#run-choice").hidden = !isComparison;

  const filterForm = find("#filters");
  filterForm.oninput = () => showGroups(chosenRun());
  filterForm.onsubmit = (event) => event.preventDefault();
  const hasTrainingSamples = runs[0].chunks.some((chunk) => chunk.kind === "train");
  if (!hasTrainingSamples) filterForm.elements.kind.value = "eval";
}

document.title = `${runs.map((run) => run.name).join(", ")} · raylrl`;
find("#written").textContent = `Written ${written}`;
find("#summary").append(...runs.map(summaryElement));
setUpSampleControls();
drawLearning();
drawHealth();
drawTime();
offerAnyMetric();
showConcerns();
showSettings();
await showSamples();
