function summary(run) {
  const { task, profile, algo } = run.settings;
  const [steps, seconds] = run.series.rl["time/step_s"] ?? [[], []];
  const total = sum(seconds);
  const [unit, size] = total > 7200 ? ["hour", 3600] : total > 120 ? ["minute", 60] : ["second", 1];
  const time = counted(number(total / size), unit);
  const [evaluated, rewards] = run.series.rl["eval/reward"] ?? [[], []];
  const errors = run.series.rl["eval/reward_stderr"]?.[1] ?? [];
  const at = (index) =>
    `${number(rewards.at(index))}${errors.length ? ` ± ${number(errors.at(index))}` : ""} at step ${evaluated.at(index)}`;
  return [
    make("h1", run.name),
    make("p.faint", `Task ${task}, ${algo}, profile ${profile}: ${counted(steps.at(-1) ?? 0, "RL step")} in ${time}.`),
    rewards.length > 0 && make("p", "Held-out reward: ", rewards.length > 1 && `${at(0)}, and `, make("b", at(-1)), "."),
  ];
}

function showConcerns() {
  const found = runs.flatMap((run) => run.concerns.map((it) => (runs.length > 1 ? `${run.name}: ${it}` : it)));
  find("#concerns").append(...(found.length ? found.map((it) => make("li.concern", it)) : [make("li.faint", "No warnings.")]));
}

function flattened(value, path = "") {
  if (value === null || typeof value !== "object" || Array.isArray(value)) return [[path, JSON.stringify(value)]];
  return Object.entries(value).flatMap(([key, it]) => flattened(it, path ? `${path}.${key}` : key));
}

function showSettings() {
  const each = runs.map((run) => new Map(flattened(run.settings)));
  const keys = [...new Set(each.flatMap((it) => [...it.keys()]))];
  const shown = keys.filter((key) => runs.length === 1 || each.some((it) => it.get(key) !== each[0].get(key)));
  find("#settings summary").textContent = runs.length > 1 ? "The settings that differ" : "All settings";
  find("#settings details").open = runs.length > 1;
  find("#settings table").append(
    make("tr", make("th"), runs.map((run) => make("th", run.name))),
    ...shown.map((key) => make("tr", make("td", key), each.map((it) => make("td", it.get(key) ?? "")))),
  );
}

const chosenRun = () => runs[find("#run").selectedIndex];
const showSamples = () => Promise.all([showPairs(chosenRun()), showGroups(chosenRun())]);

document.title = `${runs.map((run) => run.name).join(", ")} · raylrl`;
find("#written").textContent = `Written ${written}`;
find("#summary").append(...runs.map((run) => make("div", summary(run))));
find("#run").append(...runs.map((run) => make("option", run.name)));
find("#run-choice").hidden = runs.length === 1;
find("#run").onchange = showSamples;
find("#filters").oninput = () => showGroups(chosenRun());
find("#filters").onsubmit = (event) => event.preventDefault();
if (!runs[0].chunks.some((it) => it.kind === "train")) find("#filters").elements.kind.value = "eval";
drawLearning();
drawHealth();
drawTime();
offerAnyMetric();
showConcerns();
showSettings();
await showSamples();
