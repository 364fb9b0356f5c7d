// The run's facts, and small helpers for the page. document.py joins all scripts into one module, and this comes first.

const find = (selector) => document.querySelector(selector);

// `written` is when the page was made. `runs` has one entry, or several if runs are compared. Each run has:
//   name, settings
//   series:   series[stage][metric] is [steps, values]. The stages are "rl", "warmup" and "reward_model".
//   concerns: warnings about the run, as sentences
//   chunks:   {kind, step, replies} for each step whose samples the page holds. A kind is "train", "eval" or "base".
//   stride:   the page holds the samples of one step in this many
const { runs, written } = JSON.parse(find("#facts").textContent);
const isComparison = runs.length > 1;

// Returns a new element, as in make("p.faint", "Some text"). A child may be an array of children.
// A child that is null, undefined or false is left out, so `isShown && make(...)` gives an optional child.
// This is the only way in which the page makes content. Strings become text nodes, so a model's text is never markup.
function make(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter((name) => name !== ""));
  element.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

// Returns a number as text, with at most three significant digits.
function formatNumber(value) {
  if (typeof value !== "number") return String(value);
  return String(Number(value.toPrecision(3)));
}

// Returns a text such as "1 token" or "1,200 tokens". The count may be a number that is already text.
function countOf(count, singular, plural = `${singular}s`) {
  const noun = Number(count) === 1 ? singular : plural;
  return `${count.toLocaleString("en")} ${noun}`;
}

function asText(value) {
  return typeof value === "string" ? value : JSON.stringify(value, null, 1);
}

function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

// Returns a metric's [steps, values] in the run's RL stage. Both are empty if the run lacks that metric.
function rlCurve(run, key) {
  return run.series.rl[key] ?? [[], []];
}
