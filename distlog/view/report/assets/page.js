// The page is a function of two things: `report`, the data, and `state`, all that the reader has
// chosen. Sections only describe their elements with `h`. When either thing changes, `render`
// describes the whole page again, and `patch` changes the elements that differ. So no two parts can
// disagree, and what did not change keeps its focus, scroll and sound.

// ---- The data

const ARRAYS = { u2: Uint16Array, i4: Int32Array, f4: Float32Array, f8: Float64Array };

let report; // the last block, which names the others by number
let block; // a function from a block's number to its data

function unpack(_, value) {
  if (!value?.$array) return value;
  const text = atob(value.base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return Array.from(new ARRAYS[value.$array](bytes.buffer));
}

function load(texts) {
  const parsed = [];
  block = (number) => (parsed[number] ??= JSON.parse(texts[number], unpack));
  report = block(texts.length - 1);
  // A group has one name in the legend and one colour. Without --group-by, each run is a group.
  report.groups.forEach((group, place) => {
    group.place = place;
    group.runs = group.members.map((member) => Object.assign(report.runs[member], { place: member, group }));
    group.axes ??= group.runs[0].axes;
    group.best = report.best?.group === place && report.best.text;
  });
}

// ---- The reader's choices, by name. They last as long as the tab, through Back and reloading.

const state = {};
const storageName = () => `distlog ${location.pathname}`;

function restore() {
  try {
    const saved = JSON.parse(sessionStorage[storageName()] ?? "{}");
    if (report.runs.some((run) => run.directory === saved.directory)) Object.assign(state, saved);
  } catch {} // a browser may forbid storage
  state.directory = report.runs[0].directory; // other runs may be written to the same file later
}

function choose(changes) {
  Object.assign(state, changes);
  try {
    sessionStorage[storageName()] = JSON.stringify(state);
  } catch {}
  render();
}

const isSeveral = () => report.runs.length > 1;
const isShown = (group) => !state.hidden?.includes(group.id);
const shownGroups = () => report.groups.filter(isShown);
const shownRuns = () => report.runs.filter((run) => isShown(run.group));

// Any of the search's words may match. In a word, * stands for anything.
function matching(items) {
  const words = (state.search ?? "").split(/[\s,|]+/).filter(Boolean);
  const literal = (text) => text.replace(/[^\w]/g, "\\$&");
  const pattern = new RegExp(words.map((word) => word.split(/\*+/).map(literal).join(".*")).join("|"), "i");
  return items.filter((item) => pattern.test(item.key));
}

// ---- Elements. Users' text only ever becomes text nodes.

class View {
  constructor(name, properties, children) {
    this.name = name;
    this.properties = properties;
    this.children = children;
  }
}

// h("p.note", {title: "..."}, ...children). Children that are not text or views are left out.
// The property `key` tells like siblings apart, so that each keeps its own element.
function h(name, ...children) {
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  return new View(name, properties, children);
}

function patch(parent, children) {
  const views = children.flat(Infinity).filter((child) => typeof child === "string" || child instanceof View);
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(node.kind)) spare.set(node.kind, []);
    spare.get(node.kind).push(node);
  }
  const nodes = views.map((view) => {
    const kind = view.name ? `${view.name} ${Object.keys(view.properties)} ${view.properties.key}` : "text";
    return update(spare.get(kind)?.shift() ?? Object.assign(create(view), { kind }), view);
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function create(view) {
  if (!view.name) return new Text(view);
  const [tag, ...classes] = view.name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return element;
}

function update(node, view) {
  if (!view.name) {
    if (node.data !== view) node.data = view;
    return node;
  }
  if (view.children.length) patch(node, view.children); // one with none is a drawing's to fill
  for (const [name, value] of Object.entries(view.properties)) {
    if (node.given?.[name] === value) continue;
    if (name.includes("-")) node.setAttribute(name, value);
    else node[name] = value;
  }
  node.given = view.properties;
  return node;
}

// ---- Numbers in words

const whole = (number) => Math.round(number).toLocaleString("en-US");
const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const cut = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const dates = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium" });
const when = (time) => dates.format(time * 1000);

function amount(value, isTime) {
  const size = Math.abs(value);
  if (!Number.isFinite(value)) return "not finite";
  if (isTime) {
    const [scale, unit] = size >= 1 || !size ? [1, "s"] : size >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
    return `${amount(Number((value * scale).toPrecision(4)))} ${unit}`;
  }
  if (size >= 1e16 || (size && size < 1e-4)) return Number(value.toPrecision(6)).toExponential();
  return size >= 1e5 ? whole(value) : value.toLocaleString("en-US", { maximumSignificantDigits: 6 });
}

// ---- Parts that sections share

const dark = matchMedia("(prefers-color-scheme: dark)");
const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const paletteName = (place) => `c${place % 20}`;
const isDashed = (group) => Math.floor(group.place / 20) % 2 === 1;

const heading = (title, ...rest) => h("div.bar", h("h2", title), rest);
const note = (...text) => h("p.note", text);
const swatch = (colour, line = "solid") => h("span.swatch", { style: `border-top: 3px ${line} var(--${colour})` });
const groupSwatch = (group) => swatch(paletteName(group.place), isDashed(group) ? "dotted" : "solid");
const runName = (run) => h("span", { title: run.directory }, groupSwatch(run.group), run.name);
const badge = (word, text = word) => h("span.status", { "data-status": word }, text);
const noMatch = () => note("No key matches the search, in the runs that are shown.");

function fold(name, summary, content, isOpenAtFirst = false) {
  const open = state[`open ${name}`] ?? isOpenAtFirst;
  const ontoggle = ({ target }) => target.open !== open && choose({ [`open ${name}`]: target.open });
  return h("details", { key: name, open, ontoggle }, h("summary", summary), content);
}

// The first items, and a button for the rest, so that a thousand keys do not bury what follows.
function limited(name, container, items, most, build) {
  const shown = state[`all ${name}`] ? items : items.slice(0, most);
  const onclick = () => choose({ [`all ${name}`]: true });
  const rest = items.length - shown.length;
  return [h(container, shown.map(build)), rest > 0 && h("button.more", { onclick }, `Show ${whole(rest)} more`)];
}

// `options` are pairs of a value and its text.
function menu(name, label, options, value) {
  const onchange = ({ target }) => choose({ [name]: target.value });
  const option = ([value, text]) => h("option", { key: value, value }, text);
  return h("select", { id: name, ariaLabel: label, autocomplete: "off", value, onchange }, options.map(option));
}

// The chosen step, and a slider for it. Left at the end, it stays at the end as a run goes on.
function stepSlider(name, steps) {
  const sorted = [...new Set(steps)].sort((a, b) => a - b);
  const last = sorted.length - 1;
  const place = Math.max(sorted.findLastIndex((step) => step <= (state[`step ${name}`] ?? Infinity)), 0);
  const oninput = ({ target }) => choose({ [`step ${name}`]: target.value < last ? sorted[target.value] : null });
  const input = h("input", { type: "range", ariaLabel: "Step", autocomplete: "off", max: last, value: place, oninput });
  return [sorted[place], h("span.bar.slider", last > 0 && input, last >= 0 && h("output", `step ${whole(sorted[place])}`))];
}

// Each column has a `title`, a `cell(item)` and, if it can be sorted, a `value(item)`.
function table(name, columns, items, topRow) {
  const nameOf = (column) => column.name ?? column.title;
  const [sortedBy, sign] = state[`sort ${name}`] ?? [];
  const value = columns.find((column) => nameOf(column) === sortedBy)?.value;
  if (value) {
    const compare = (a, b) => (isNaN(a - b) ? `${a}`.localeCompare(`${b}`, "en", { numeric: true }) : a - b);
    const known = items.filter((item) => value(item) != null).sort((a, b) => sign * compare(value(a), value(b)));
    items = [...known, ...items.filter((item) => value(item) == null)];
  }
  const header = (column) => {
    if (!column.value) return h(`th${column.kind ?? ""}`, column.title);
    const own = nameOf(column) === sortedBy ? sign : 0;
    const onclick = () => choose({ [`sort ${name}`]: [nameOf(column), own > 0 ? -1 : 1] });
    const ariaSort = ["descending", "none", "ascending"][own + 1];
    return h(`th.sortable${column.kind ?? ""}`, { ariaSort, onclick }, column.title);
  };
  const cell = (item, column) => h(`td${column.kind ?? ""}`, { title: column.hint?.(item) || "" }, column.cell(item));
  const rows = items.map((item) => h("tr", columns.map((column) => cell(item, column))));
  return h("div.scroll", h("table", h("thead", topRow, h("tr", columns.map(header))), h("tbody", rows)));
}
