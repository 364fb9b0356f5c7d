// Turns samples into elements. A "sample" is one reply, as a line of a file in the run's samples/ folder, with
// `pictures` added: a map from the path of each picture to its base64. The helpers come from dom.js.

// Returns an element that shows only its title until it is clicked.
function folded(title, ...content) {
  return make("details", make("summary", title), ...content);
}

// Returns the element for one message of a conversation, with any tools that it calls or offers.
function messageElement(message) {
  const lines = [message.content];
  for (const call of message.tool_calls ?? []) {
    lines.push(`${call.function.name}(${JSON.stringify(call.function.arguments)})`);
  }
  for (const tool of message.tools ?? []) {
    lines.push(tool.function?.name ?? asText(tool));
  }
  const speaker = [message.role, message.name].filter(Boolean).join(" ");
  const text = lines.filter(Boolean).join("\n");
  return make("div.turn", make("div.role", speaker), make("div.text", text));
}

// Returns the messages of a sample in two parts: the `prompt` that its group shares, and its own `earlierTurns`.
// The sample of a trajectory is its last turn, so `sample.prompt` holds the earlier turns too.
function splitPrompt(sample) {
  const firstPrompt = sample.earlier?.[0]?.prompt;
  if (firstPrompt === undefined) {
    return { prompt: sample.prompt, earlierTurns: [] };
  }
  if (typeof firstPrompt === "number") {
    // The first turn's prompt is stored as a count of the messages with which the last turn's prompt begins.
    return { prompt: sample.prompt.slice(0, firstPrompt), earlierTurns: sample.prompt.slice(firstPrompt) };
  }
  const earlierTurns = sample.earlier.map((turn) => ({ role: "assistant", content: turn.text }));
  return { prompt: firstPrompt, earlierTurns };
}

// Returns the elements for a sample's prompt. What comes before the last user message is folded away.
function promptElements(sample) {
  const { prompt } = splitPrompt(sample);
  const firstShown = Math.max(prompt.findLastIndex((message) => message.role === "user"), 0);
  const elements = prompt.slice(firstShown).map(messageElement);
  if (firstShown > 0) {
    const earlierElements = prompt.slice(0, firstShown).map(messageElement);
    elements.unshift(folded(countOf(firstShown, "earlier message"), earlierElements));
  }
  return elements;
}

// Returns the element for one entry of a reply's `info`: a picture, folded text, or null if the value is empty.
function infoElement(sample, key, value) {
  if (sample.pictures.has(value)) {
    const imageType = value.endsWith(".svg") ? "svg+xml" : value.split(".").at(-1);
    const image = make("img");
    image.alt = key;
    image.src = `data:image/${imageType};base64,${sample.pictures.get(value)}`;
    return image;
  }
  if (value === "" || value === null) return null;
  return folded(key, make("div.text", asText(value)));
}

function advantageElement(advantage) {
  if (advantage > 0) return make("span.good", `advantage +${formatNumber(advantage)}`);
  if (advantage < 0) return make("span.bad", `advantage ${formatNumber(advantage)}`);
  return make("span", `advantage ${formatNumber(advantage)}`);
}

// Returns the line above a reply: its reward, advantage and length, and what went wrong with it.
function replyHeading(sample, title) {
  const facts = [];
  if (title) facts.push(make("b", title));
  facts.push(make("b", sample.reward === null ? "unscored" : `reward ${formatNumber(sample.reward)}`));
  if (typeof sample.advantage === "number") facts.push(advantageElement(sample.advantage));
  facts.push(make("span", countOf(sample.tokens, "token")));
  if (sample.ending) facts.push(make("span", `ending: ${sample.ending}`));
  if (sample.finish_reason === "length") facts.push(make("span.bad", "cut off"));
  if (sample.judge_failure) facts.push(make("span.bad", sample.judge_failure));
  if (sample.dropped) facts.push(make("span.bad", `dropped: ${sample.dropped}`));
  return make("div.facts", facts);
}

// Returns the element for one reply. It is dimmed if the reply does not match the filters.
function replyElement(sample, { title, isMatch = true } = {}) {
  const metrics = Object.entries(sample.parts).map(([name, value]) => make("span", `${name} ${formatNumber(value)}`));
  return make(
    isMatch ? "div.reply" : "div.reply.unmatched",
    replyHeading(sample, title),
    splitPrompt(sample).earlierTurns.map(messageElement),
    make("div.text.written", sample.text),
    make("div.facts", metrics),
    sample.verdict !== null && folded("verdict", make("div.text", sample.verdict)),
    Object.entries(sample.info).map(([key, value]) => infoElement(sample, key, value)),
  );
}

// Returns the element for replies to one prompt. `sample` is any of them, and gives the row, the model and the prompt.
function groupElement(sample, labels, replyElements) {
  const facts = [...labels, `row ${sample.row_id}`, sample.model].map((fact) => make("span", fact));
  return make("div.group", make("div.facts", facts), promptElements(sample), make("div.replies", replyElements));
}
