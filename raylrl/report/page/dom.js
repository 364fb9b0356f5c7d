const find = (selector) => document.querySelector(selector);
const { runs, written } = JSON.parse(find("#facts").textContent);

// The only way in which this page makes content. Strings become text nodes, so a model's text is never markup.
function make(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.flat().filter((it) => it !== null && it !== undefined && it !== false));
  return element;
}

const number = (value) => (typeof value === "number" ? String(Number(value.toPrecision(3))) : String(value));
const counted = (count, noun, plural = `${noun}s`) => `${count.toLocaleString("en")} ${Number(count) === 1 ? noun : plural}`;
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 1));
const sum = (values) => values.reduce((total, it) => total + it, 0);
