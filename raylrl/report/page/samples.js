const GROUPS_AT_ONCE = 10;
const PAIRS_AT_ONCE = 3;

// The browser may still be reading the file. An element is whole once something follows it.
async function contentOf(run, { kind, step }) {
  const element = () => document.getElementById(`${runs.indexOf(run)}-${kind}-${step}`);
  while (!element()?.nextSibling && document.readyState === "loading") await new Promise((resume) => setTimeout(resume, 10));
  return element().content.textContent;
}

async function samplesOf(run, chunk) {
  const text = atob(await contentOf(run, chunk));
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const [pictures, ...samples] = (await new Response(stream).text()).split("\n").flatMap((line) => {
    try { return [JSON.parse(line)]; } catch { return []; } // The last is empty, and a crash may have cut one short.
  });
  return samples.map((sample) => ({ ...sample, pictures: new Map(Object.entries(pictures)) }));
}

function turn(message) {
  const calls = (message.tool_calls ?? []).map((it) => `${it.function.name}(${JSON.stringify(it.function.arguments)})`);
  const tools = (message.tools ?? []).map((it) => it.function?.name ?? asText(it));
  const text = [message.content, ...calls, ...tools].filter(Boolean).join("\n");
  return make("div.turn", make("div.role", [message.role, message.name].filter(Boolean).join(" ")), make("div.text", text));
}

const folded = (title, ...content) => make("details", make("summary", title), ...content);

// A trajectory's prompt holds its earlier turns too. Those belong to the reply, and the rest to the group.
function promptAndTurns(sample) {
  const first = sample.earlier?.[0]?.prompt;
  if (first === undefined) return [sample.prompt, []];
  if (typeof first === "number") return [sample.prompt.slice(0, first), sample.prompt.slice(first)];
  return [first, sample.earlier.map((it) => ({ role: "assistant", content: it.text }))];
}

function promptOf(sample) {
  const [messages] = promptAndTurns(sample);
  const shownFrom = Math.max(messages.findLastIndex((it) => it.role === "user"), 0);
  const before = messages.slice(0, shownFrom);
  const title = counted(before.length, "earlier message");
  return [before.length > 0 && folded(title, before.map(turn)), ...messages.slice(shownFrom).map(turn)];
}

function attachment(sample, [key, value]) {
  if (!sample.pictures.has(value)) return value !== "" && value !== null && folded(key, make("div.text", asText(value)));
  const type = value.endsWith(".svg") ? "svg+xml" : value.split(".").at(-1);
  return Object.assign(make("img"), { alt: key, src: `data:image/${type};base64,${sample.pictures.get(value)}` });
}

function reply(sample, { title, isMatch = true } = {}) {
  const { reward, advantage } = sample;
  const sign = advantage > 0 ? "good" : advantage < 0 ? "bad" : "";
  const faults = [sample.finish_reason === "length" && "cut off", sample.judge_failure, sample.dropped && `dropped: ${sample.dropped}`];
  return make(isMatch ? "div.reply" : "div.reply.unmatched",
    make("div.facts",
      title && make("b", title),
      make("b", reward === null ? "unscored" : `reward ${number(reward)}`),
      typeof advantage === "number" && make(`span.${sign}`, `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`),
      make("span", counted(sample.tokens, "token")),
      sample.ending && make("span", `ending: ${sample.ending}`),
      faults.filter(Boolean).map((it) => make("span.bad", it))),
    promptAndTurns(sample)[1].map(turn),
    make("div.text.written", sample.text),
    make("div.facts", Object.entries(sample.parts).map(([name, value]) => make("span", `${name} ${number(value)}`))),
    sample.verdict !== null && folded("verdict", make("div.text", sample.verdict)),
    Object.entries(sample.info).map((entry) => attachment(sample, entry)));
}

function group(samples, heading, replies) {
  const [first] = samples;
  const facts = [...heading, `row ${first.row_id}`, first.model].map((it) => make("span", it));
  return make("div.group", make("div.facts", facts), promptOf(first), make("div.replies", replies));
}

const grouped = (samples, ...keys) => Map.groupBy(samples, (it) => JSON.stringify(keys.map((key) => it[key])));

async function* pairs(run) {
  const evaluations = run.chunks.filter((it) => it.kind !== "train");
  const chunks = [...new Set([evaluations[0], evaluations.find((it) => it.kind === "eval"), evaluations.at(-1)])].filter(Boolean);
  const titles = chunks.map((it) => (it.kind === "base" ? "before the warm-up" : `step ${it.step}`));
  const byRow = await Promise.all(chunks.map(async (it) => grouped(await samplesOf(run, it), "episode_id", "row_id", "model")));
  for (const [row, samples] of byRow[0] ?? []) {
    const found = byRow.map((it, index) => it.has(row) && reply(it.get(row)[0], { title: titles[index] }));
    yield group(samples, [], found);
  }
}

// The latest step first. A group is shown whole if any of its replies passes the filters.
async function* groups(run, filters) {
  const bound = (name, unset) => (filters[name] === "" ? unset : Number(filters[name]));
  const within = (value, low, high) => value >= bound(low, -Infinity) && value <= bound(high, Infinity);
  const wanted = filters.text.toLowerCase();
  const texts = (it) => [it.text, it.verdict, it.row_id, it.dropped, ...it.prompt.map((message) => message.content)];
  const isMatch = (it) =>
    (it.reward === null ? filters.least + filters.most === "" : within(it.reward, "least", "most")) &&
    (!wanted || texts(it).some((text) => text?.toLowerCase().includes(wanted)));
  for (const chunk of run.chunks.toReversed()) {
    if (chunk.kind !== filters.kind || !within(chunk.step, "firstStep", "lastStep")) continue;
    for (const samples of grouped(await samplesOf(run, chunk), "episode_id", "model", "group").values()) {
      if (!samples.some(isMatch)) continue;
      const best = samples.toSorted((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
      yield group(samples, [`step ${chunk.step}`], best.map((it) => reply(it, { isMatch: isMatch(it) })));
    }
    yield null; // Lets a newer search take over.
  }
}

// Fills `place` from `source`, some at a time. A later call for the same place ends this one.
const sources = new Map();
async function list(place, button, source, atOnce, ifNone) {
  sources.set(place, source);
  place.replaceChildren();
  button.onclick = async () => {
    button.hidden = place.ariaBusy = true;
    for (let left = atOnce; left > 0; ) {
      const { value, done } = await source.next();
      if (sources.get(place) !== source) return;
      if (done) break;
      if (value) place.append(value);
      if (value && --left === 0) button.hidden = false;
    }
    place.ariaBusy = false;
    if (!place.children.length) place.append(make("p.faint", ifNone));
  };
  await button.onclick();
}

function showPairs(run) {
  return list(find("#pairs"), find("#more-pairs"), pairs(run), PAIRS_AT_ONCE, "There is no evaluation.");
}

function showGroups(run) {
  const filters = Object.fromEntries(new FormData(find("#filters")));
  const count = sum(run.chunks.filter((it) => it.kind === filters.kind).map((it) => it.replies));
  const thinned = run.stride > 1 ? ` To stay small, this page holds one step in ${run.stride}; samples/ has all.` : "";
  find("#found").textContent = `From ${counted(count, "reply", "replies")}, the latest first.${thinned}`;
  return list(find("#groups"), find("#more-groups"), groups(run, filters), GROUPS_AT_ONCE, "No reply passes these filters.");
}
