// Chooses the charts in each section of the page. plots.js draws them, and dom.js describes `runs`.
// A "key" is a metric's full name, such as "policy/reward".

// A regular expression for the start of a key that belongs to a model, as "policy" does in "policy/reward".
const MODEL = "(?!eval/|base/|time/)[^/]+";
const IDLE_PREFIX = "time/idle/";

// What raylrl itself measures of a policy. Any other metric of a policy is the task's own, such as a reward's part.
const BUILT_IN_METRICS = new Set([
  "reward", "loss", "grad_norm", "lr", "kl", "kl_per_reply", "kl_coef", "clip_fraction", "entropy", "entropy_sampled",
  "value", "value_loss", "skipped", "importance_capped", "importance_masked", "expert_load_max", "experts_idle",
  "logprob_gap", "sync_gap", "staleness_max", "reply_tokens", "truncated", "flat_groups", "tokens_trained",
  "tokens_computed", "nonfinite_updates", "replicas", "length_reward_correlation",
]);

const AXIS_FROM_ZERO = { yaxis: { rangemode: "tozero" } };
const AXIS_OF_SHARES = { yaxis: { range: [-0.03, 1.03], tickformat: ".0%" } };
const AXIS_OF_CORRELATIONS = { yaxis: { range: [-1.05, 1.05] } };

function drawLearning() {
  const container = find("#learning > .charts");
  addLineChart(container, "Reward by step", keysMatching(`${MODEL}/reward|eval/reward`), {
    nameOf: (key) => (key.startsWith("eval/") ? "held out" : prefixOf(key)),
    isWide: true,
  });
  drawTaskMetrics(container);
  addLineChart(container, "Warm-up loss", keysMatching(`${MODEL}/loss`, "warmup"), { stage: "warmup" });
  const accuracyKeys = keysMatching(".*/accuracy", "reward_model");
  addLineChart(container, "Reward model's accuracy", accuracyKeys, { stage: "reward_model" });

  // These are an evaluation's metrics other than its reward, standard errors, and counts of rows and replies.
  const otherEvalKeys = keysMatching("eval/(?!reward$|(.*/)?reward_stderr$|rows$|replies/).*");
  find("#evaluations").hidden = otherEvalKeys.length === 0;
  for (const key of otherEvalKeys) {
    addLineChart(find("#evaluations .charts"), key.slice("eval/".length), [key]);
  }
}

// Adds a chart for each metric that the task itself records, with a line for each policy.
function drawTaskMetrics(container) {
  const policies = keysMatching(`${MODEL}/(reward|truncated)`).map(prefixOf);
  const policyKeys = keysOf("rl").filter((key) => policies.includes(prefixOf(key)));
  const keysByMetric = Map.groupBy(policyKeys, (key) => key.slice(key.indexOf("/") + 1));
  for (const [metric, keys] of keysByMetric) {
    if (!BUILT_IN_METRICS.has(metric)) addLineChart(container, metric, keys);
  }
}

function drawHealth() {
  const container = find("#health .charts");
  const charts = [
    ["KL to the start of RL", "kl", AXIS_FROM_ZERO],
    ["Entropy", "entropy_sampled", AXIS_FROM_ZERO],
    ["Tokens in a reply", "reply_tokens", AXIS_FROM_ZERO],
    ["Replies cut off", "truncated", AXIS_OF_SHARES],
    ["Log-prob gap, sampler to learner", "logprob_gap", AXIS_FROM_ZERO],
    ["Staleness, in steps", "staleness_max", AXIS_FROM_ZERO],
    ["Groups with equal rewards", "flat_groups", AXIS_OF_SHARES],
    ["Correlation of length and reward", "length_reward_correlation", AXIS_OF_CORRELATIONS],
    ["Critic's loss", "value_loss", AXIS_FROM_ZERO],
    ["Gradient norm", "grad_norm", AXIS_FROM_ZERO],
  ];
  for (const [title, metric, layout] of charts) {
    addLineChart(container, title, keysMatching(`${MODEL}/${metric}`), { layout });
  }
  const failureKeys = keysMatching(`${MODEL}/failures|replies/unscored|rows/set_aside`);
  addLineChart(container, "Judge failures and unscored replies", failureKeys, {
    nameOf: (key) => key,
    layout: AXIS_FROM_ZERO,
  });
}

// Returns {role, busyShare} for the learner and for each pool of replicas.
// Each share is of the run's time, so a long step counts for more than a short one.
function busyShares(run) {
  const [steps, stepSeconds] = rlCurve(run, "time/step_s");
  const secondsByStep = new Map(steps.map((step, index) => [step, stepSeconds[index]]));
  const shares = [];
  if (run.series.rl["time/learn_s"]) {
    const [, learnSeconds] = run.series.rl["time/learn_s"];
    shares.push({ role: "learner", busyShare: sum(learnSeconds) / sum(stepSeconds) });
  }
  for (const [key, [poolSteps, idleShares]] of Object.entries(run.series.rl)) {
    if (!key.startsWith(IDLE_PREFIX)) continue;
    const totalSeconds = poolSteps.map((step) => secondsByStep.get(step));
    const idleSeconds = totalSeconds.map((seconds, index) => idleShares[index] * seconds);
    shares.push({ role: key.slice(IDLE_PREFIX.length), busyShare: 1 - sum(idleSeconds) / sum(totalSeconds) });
  }
  return shares;
}

// Adds a chart with a bar for each of the run's roles, divided into busy and idle time.
function drawBusyBars(container, run) {
  const shares = busyShares(run);
  if (shares.length === 0) return;
  const bars = (name, color, lengths) => ({
    type: "bar",
    orientation: "h",
    name,
    marker: { color },
    y: shares.map(({ role }) => escapeLabel(role)),
    x: lengths,
  });
  const busyBars = bars("busy", COLOURS[0], shares.map(({ busyShare }) => busyShare));
  const idleBars = bars("idle", "#8884", shares.map(({ busyShare }) => 1 - busyShare));
  const title = isComparison ? `Busy and idle, by role: ${run.name}` : "Busy and idle, by role";
  addFigure(container, title, [busyBars, idleBars], {
    barmode: "stack",
    hovermode: "y unified",
    xaxis: { tickformat: ".0%", dtick: 0.25 },
    yaxis: { type: "category" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  });
}

function drawTime() {
  const container = find("#time .charts");
  const phaseNames = {
    "time/step_s": "whole step",
    "time/wait_s": "waiting for replies",
    "time/learn_s": "learning",
    "time/sync_s": "sending weights",
  };
  addLineChart(container, "Seconds in each step", keysMatching("time/(step|wait|learn|sync)_s"), {
    nameOf: (key) => phaseNames[key],
    isWide: true,
    layout: AXIS_FROM_ZERO,
  });
  for (const run of runs) drawBusyBars(container, run);
  addLineChart(container, "Idle share of each step", keysMatching(`${IDLE_PREFIX}.*`), {
    nameOf: (key) => key.slice(IDLE_PREFIX.length),
    layout: AXIS_OF_SHARES,
  });
  const replicaKeys = keysMatching(`${MODEL}/replicas`);
  addLineChart(container, "Replicas", replicaKeys, { layout: AXIS_FROM_ZERO });
  if (replicaKeys.length === 0) {
    container.after(make("p.faint", "No pool is elastic, so the numbers of replicas are as set."));
  }
}

// Fills the menu of all metrics. Choosing one adds its chart to the page.
function offerAnyMetric() {
  const menu = find("#metric");
  const metrics = [];
  menu.append(make("option", ""));
  for (const stage of Object.keys(runs[0].series)) {
    for (const key of keysOf(stage).sort()) {
      metrics.push({ stage, key });
      menu.append(make("option", stage === "rl" ? key : `${stage}: ${key}`));
    }
  }
  menu.onchange = () => {
    const metric = metrics[menu.selectedIndex - 1]; // The first option is the blank one.
    if (!metric) return;
    addLineChart(find("#settings .charts"), menu.value, [metric.key], { stage: metric.stage, isWide: true });
  };
}
