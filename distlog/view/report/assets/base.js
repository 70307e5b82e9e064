// The data, the reader's choices, and building elements. Users' text only ever becomes text nodes.

const ARRAYS = { u2: Uint16Array, i4: Int32Array, f4: Float32Array, f8: Float64Array };

const byId = (id) => document.getElementById(id);

function block(number) {
  return JSON.parse(byId(`b${number}`).textContent, (_, value) => {
    if (!value?.$array) return value;
    const text = atob(value.base64);
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    return Array.from(new ARRAYS[value.$array](bytes.buffer));
  });
}

const report = block(document.body.dataset.index);
const runs = report.runs;
const isSeveral = runs.length > 1;
runs.forEach((run, place) => Object.assign(run, { place, shown: true }));
const shownRuns = () => runs.filter((run) => run.shown);

// make("p.note", {title: "..."}, children...). Children that are not text or elements are left out.
function make(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return fill(element, ...children);
}

function fill(element, ...children) {
  const isContent = (child) => typeof child === "string" || child instanceof Node;
  element.replaceChildren(...children.flat(3).filter(isContent));
  return element;
}

const heading = (title, ...rest) => make("div.bar", make("h2", title), ...rest);
const note = (...text) => make("p.note", ...text);
const whole = (number) => Math.round(number).toLocaleString("en-US");
const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const when = (time) => new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

function amount(value, isTime) {
  if (!Number.isFinite(value)) return "not finite";
  const size = Math.abs(value);
  const [scale, unit] = !isTime ? [1, ""] : size >= 1 ? [1, " s"] : size >= 1e-3 ? [1e3, " ms"] : [1e6, " µs"];
  return Number((value * scale).toPrecision(4)) + unit;
}

const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const palette = (place) => style("runs").split(/\s+/)[place % 20];
const colour = (run) => palette(run.place);
const isDashed = (run) => Math.floor(run.place / 20) % 2 === 1;

function swatch(color, dashed) {
  return make("span.swatch", { style: `color: ${color}; border-top-style: ${dashed ? "dotted" : "solid"}` });
}

const runName = (run) => make("span", { title: run.directory }, swatch(colour(run), isDashed(run)), run.name);

function status(word, text = word) {
  const badge = make("span.status", text);
  badge.dataset.status = word;
  return badge;
}

// Any of the search's words may match. In a word, * stands for anything.
function matching(items) {
  const words = byId("search").value.split(/[\s,|]+/).filter(Boolean);
  const literal = (text) => text.replace(/[^\w]/g, "\\$&");
  const pattern = new RegExp(words.map((word) => word.split(/\*+/).map(literal).join(".*")).join("|"), "i");
  return items.filter((item) => pattern.test(item.key));
}

// The first items, and a button for the rest, so that a thousand keys do not bury what follows.
function limited(container, items, most, build) {
  fill(container, items.slice(0, most).map(build));
  if (items.length <= most) return [container];
  const button = make("button.more", `Show ${whole(items.length - most)} more`);
  button.onclick = () => {
    container.append(...items.slice(most).map(build));
    button.remove();
  };
  return [container, button];
}

// A slider over steps, which starts at the last, or where it was left. `memory` keeps that step.
function stepSlider(steps, memory, onchange) {
  const sorted = [...new Set(steps)].sort((a, b) => a - b);
  const input = make("input", { type: "range", min: 0, max: sorted.length - 1, ariaLabel: "Step" });
  const output = make("output");
  input.value = sorted.includes(memory.step) ? sorted.indexOf(memory.step) : sorted.length - 1;
  input.hidden = sorted.length < 2;
  const update = () => {
    memory.step = sorted[input.value];
    fill(output, sorted.length ? `step ${whole(memory.step)}` : "");
  };
  update();
  input.oninput = () => (update(), onchange());
  return make("span.bar.slider", input, output);
}
