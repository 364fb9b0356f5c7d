const COLOURS = ["#2f6fdb", "#e07b18", "#1f9d6b", "#c23f7a", "#8358d6", "#9a8a16", "#159bb3", "#7d8594"];
const DASHES = ["solid", "dot", "dash", "dashdot"];
const NOT_A_PART = new RegExp(
  "^(reward|loss|grad_norm|lr|kl(_per_reply|_coef)?|clip_fraction|entropy(_sampled)?|value(_loss)?|skipped|" +
    "importance_(capped|masked)|expert_load_max|experts_idle|" +
    "(logprob|sync)_gap|staleness_max|reply_tokens|truncated|flat_groups|tokens_(trained|computed)|" +
    "nonfinite_updates|replicas|length_reward_correlation)$",
);
const POLICY = "(?!eval/|base/|time/)[^/]+";

const keysOf = (stage) => [...new Set(runs.flatMap((run) => Object.keys(run.series[stage])))];
const matching = (pattern, stage = "rl") => keysOf(stage).filter((key) => new RegExp(`^(${pattern})$`).test(key));
// Plotly reads some tags in a label.
const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// With several runs, colour tells the run, and dashes tell the metric.
function curves(keys, stage, nameOf) {
  return runs.flatMap((run, runIndex) =>
    keys.flatMap((key, keyIndex) => {
      if (!run.series[stage][key]) return [];
      const [x, y] = run.series[stage][key];
      const errors = run.series[stage][`${key}_stderr`]?.[1];
      const names = runs.length > 1 ? [run.name, ...(keys.length > 1 ? [nameOf(key)] : [])] : [nameOf(key)];
      const color = COLOURS[(runs.length > 1 ? runIndex : keyIndex) % COLOURS.length];
      return {
        x, y, name: label(names.join(": ")),
        mode: x.length < 12 || key.startsWith("eval/") ? "lines+markers" : "lines",
        line: { color, width: 1.8, dash: DASHES[runs.length > 1 ? keyIndex % DASHES.length : 0] },
        marker: { size: 5 },
        error_y: { visible: errors?.length === y.length, array: errors ?? [], thickness: 1.2 },
      };
    }),
  );
}

const drawings = new Map();
const whenSeen = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((it) => it.isIntersecting)) {
    whenSeen.unobserve(target);
    setTimeout(drawings.get(target)); // One at a time, so that the page answers in between.
  }
}, { rootMargin: "100px" });

function draw(place, title, traces, layout = {}, isWide = false) {
  if (!traces.length) return;
  const area = make("div");
  place.append(make(isWide ? "figure.wide" : "figure", make("figcaption", title), area));
  const axis = { gridcolor: "#8883", zerolinecolor: "#8886", automargin: true };
  const isShort = traces.every((it) => it.x.at(-1) <= 6);
  drawings.set(area, () => Plotly.newPlot(area, traces, {
    margin: { l: 38, r: 8, t: 6, b: 24 }, paper_bgcolor: "#0000", plot_bgcolor: "#0000",
    font: { family: "system-ui, sans-serif", size: 11, color: getComputedStyle(find("#written")).color },
    hovermode: "x unified", hoverlabel: { bgcolor: getComputedStyle(area.parentNode).backgroundColor, namelength: -1 },
    showlegend: traces.length > 1, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    ...layout,
    xaxis: { ...axis, ...(isShort && { dtick: 1 }), ...layout.xaxis },
    yaxis: { ...axis, exponentformat: "e", ...layout.yaxis },
  }, { displayModeBar: false, responsive: true }));
  whenSeen.observe(area);
}

function chart(place, title, keys, { stage = "rl", nameOf = (key) => key.split("/")[0], layout, isWide } = {}) {
  draw(place, title, curves(keys, stage, nameOf), layout, isWide);
}

function drawLearning() {
  const place = find("#learning > .charts");
  const nameOf = (key) => (key.startsWith("eval/") ? "held out" : key.split("/")[0]);
  chart(place, "Reward by step", matching(`${POLICY}/reward|eval/reward`), { nameOf, isWide: true });
  const policies = matching(`${POLICY}/(reward|truncated)`).map((key) => key.split("/")[0]);
  const parts = Map.groupBy(
    keysOf("rl").filter((key) => policies.includes(key.split("/")[0])),
    (key) => key.slice(key.indexOf("/") + 1),
  );
  for (const [part, keys] of parts) if (!NOT_A_PART.test(part)) chart(place, part, keys);
  chart(place, "Warm-up loss", matching(`${POLICY}/loss`, "warmup"), { stage: "warmup" });
  chart(place, "Reward model's accuracy", matching(".*/accuracy", "reward_model"), { stage: "reward_model" });
  const others = matching("eval/(?!reward$|(.*/)?reward_stderr$|rows$|replies/).*");
  find("#evaluations").hidden = !others.length;
  for (const key of others) chart(find("#evaluations .charts"), key.slice("eval/".length), [key]);
}

function drawHealth() {
  const place = find("#health .charts");
  const fromZero = { yaxis: { rangemode: "tozero" } };
  const share = { yaxis: { range: [-0.03, 1.03], tickformat: ".0%" } };
  for (const [title, metric, layout] of [
    ["KL to the start of RL", "kl", fromZero],
    ["Entropy", "entropy_sampled", fromZero],
    ["Tokens in a reply", "reply_tokens", fromZero],
    ["Replies cut off", "truncated", share],
    ["Log-prob gap, sampler to learner", "logprob_gap", fromZero],
    ["Staleness, in steps", "staleness_max", fromZero],
    ["Groups with equal rewards", "flat_groups", share],
    ["Correlation of length and reward", "length_reward_correlation", { yaxis: { range: [-1.05, 1.05] } }],
    ["Critic's loss", "value_loss", fromZero],
    ["Gradient norm", "grad_norm", fromZero],
  ]) chart(place, title, matching(`${POLICY}/${metric}`), { layout });
  const lost = matching(`${POLICY}/failures|replies/unscored|rows/set_aside`);
  chart(place, "Judge failures and unscored replies", lost, { nameOf: (key) => key, layout: fromZero });
}

// A share of the run's time, so a long step counts for more than a short one.
function busyShares(run) {
  const [steps, seconds] = run.series.rl["time/step_s"] ?? [[], []];
  const secondsAt = new Map(steps.map((step, index) => [step, seconds[index]]));
  const shares = Object.entries(run.series.rl).filter(([key]) => key.startsWith("time/idle/")).map(([key, [x, idle]]) => [
    key.slice("time/idle/".length),
    1 - sum(x.map((step, index) => idle[index] * secondsAt.get(step))) / sum(x.map((step) => secondsAt.get(step))),
  ]);
  const learning = run.series.rl["time/learn_s"]?.[1];
  return learning ? [["learner", sum(learning) / sum(seconds)], ...shares] : shares;
}

function drawTime() {
  const place = find("#time .charts");
  const phases = { step_s: "whole step", wait_s: "waiting for replies", learn_s: "learning", sync_s: "sending weights" };
  chart(place, "Seconds in each step", matching("time/(step|wait|learn|sync)_s"), {
    nameOf: (key) => phases[key.slice("time/".length)], isWide: true, layout: { yaxis: { rangemode: "tozero" } },
  });
  for (const run of runs) {
    const shares = busyShares(run);
    const bars = [["busy", COLOURS[0], (it) => it], ["idle", "#8884", (it) => 1 - it]].map(([name, color, of]) => ({
      type: "bar", orientation: "h", name, marker: { color },
      y: shares.map(([role]) => label(role)), x: shares.map(([, share]) => of(share)),
    }));
    draw(place, `Busy and idle, by role${runs.length > 1 ? `: ${run.name}` : ""}`, shares.length ? bars : [], {
      barmode: "stack", hovermode: "y unified", xaxis: { tickformat: ".0%", dtick: 0.25 }, yaxis: { type: "category" },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    });
  }
  chart(place, "Idle share of each step", matching("time/idle/.*"), {
    nameOf: (key) => key.slice("time/idle/".length), layout: { yaxis: { range: [-0.03, 1.03], tickformat: ".0%" } },
  });
  const replicas = matching(`${POLICY}/replicas`);
  chart(place, "Replicas", replicas, { layout: { yaxis: { rangemode: "tozero" } } });
  if (!replicas.length) place.after(make("p.faint", "No pool is elastic, so the numbers of replicas are as set."));
}

function offerAnyMetric() {
  const choice = find("#metric");
  const metrics = Object.keys(runs[0].series).flatMap((stage) => keysOf(stage).sort().map((key) => [stage, key]));
  choice.append(make("option", ""), ...metrics.map(([stage, key]) => make("option", stage === "rl" ? key : `${stage}: ${key}`)));
  choice.onchange = () => {
    const [stage, key] = metrics[choice.selectedIndex - 1] ?? [];
    if (key) chart(find("#settings .charts"), choice.value, [key], { stage, isWide: true });
  };
}
