// Drawing only what is in view, and what all plots share: zoom, hover and the x axis.

const watched = new Set();
const inView = new Set();
const everSeen = new Set();
let isDrawing = false;
const plotlyIsLoaded = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

const watcher = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) inView[isIntersecting ? "add" : "delete"](target);
    const newlySeen = [...inView].filter((element) => !element.describePlot && !everSeen.has(element.key));
    newlySeen.forEach((element) => everSeen.add(element.key));
    if (newlySeen.length) render();
    else drawPlots();
  },
  { rootMargin: "150px" },
);

// An element that stays empty until it first comes into view.
const lazy = (name, key, build) => h(`${name}.lazy`, { key }, everSeen.has(key) && build());

// `describePlot()` gives traces, a layout and remarks. It is called only for a plot in view, and
// again when its size, its zoom, the choices for all plots or its own `inputs` have changed.
// Each trace may have `tip(point)`, which gives the lines to show under the pointer.
function plot(key, describePlot, ...inputs) {
  const shared = [report.written, dark.matches, state.axis, state.log, state.smoothing, state.worst, state.hidden];
  inputs = JSON.stringify([shared, zoomOf(key), inputs]);
  return h("div", { key }, h("div.plot.lazy", { key, describePlot, inputs }), h("p.note.remarks"));
}

const appearance = (element) => `${element.inputs} ${element.clientWidth} ${element.clientHeight}`;

async function drawPlots() {
  for (const element of document.querySelectorAll(".lazy")) {
    watched.add(element);
    watcher.observe(element);
  }
  const isCrowded = document.querySelectorAll(".js-plotly-plot").length > 60; // the page would slow down
  for (const element of watched) {
    if (!element.isConnected) {
      watcher.unobserve(element);
      watched.delete(element);
      inView.delete(element);
    }
    if (element.data && !inView.has(element) && (isCrowded || !element.isConnected)) {
      Plotly.purge(element);
      element.classList.remove("js-plotly-plot");
      element.drawn = null;
    }
  }
  if (isDrawing) return;
  isDrawing = true;
  await plotlyIsLoaded;
  const stale = () => [...inView].find((one) => one.describePlot && one.clientWidth && one.drawn !== appearance(one));
  for (let element = stale(); element; element = stale()) {
    element.drawn = appearance(element);
    await draw(element).catch(reportError); // and the others are still drawn
    await new Promise(setTimeout); // lets the page answer between plots
  }
  isDrawing = false;
}

async function draw(element) {
  const zoom = zoomOf(element.key);
  const { traces, layout, remarks = [] } = element.describePlot(zoom);
  const axis = { gridcolor: style("grid"), linecolor: style("line"), zeroline: false, automargin: true };
  const zoomed = (range) => range && { range: [...range], autorange: false };
  const isNew = !element.data;
  patch(element.nextSibling, [remarks.filter(Boolean).map((remark) => [remark, " "])]);
  await Plotly.react(
    element,
    traces.map((trace) => ({ hoverinfo: trace.tip ? "none" : "skip", ...trace })),
    {
      width: element.clientWidth,
      height: element.clientHeight,
      margin: { l: 44, r: 8, t: 10, b: 24 },
      paper_bgcolor: style("card"),
      plot_bgcolor: style("card"),
      font: { family: "system-ui, sans-serif", size: 11, color: style("muted") },
      showlegend: false,
      hovermode: "closest",
      hoverdistance: 60,
      ...layout,
      xaxis: { ...axis, showline: true, ...layout.xaxis, ...zoomed(zoom.x) },
      yaxis: { ...axis, ticklabelstandoff: 3, ...layout.yaxis, ...zoomed(zoom.y) },
    },
    { displayModeBar: false, showTips: false, doubleClick: false },
  );
  if (!isNew) return;
  element.on("plotly_hover", ({ points: [point], event }) => showTip(point, event));
  element.on("plotly_unhover", hideTip);
  element.on("plotly_doubleclick", () => zoomOut([element.key]));
  element.on("plotly_relayout", (changed) => {
    const zoom = { ...zoomOf(element.key), isLog: state.log };
    const moved = ["x", "y"].filter((name) => Object.keys(changed).some((key) => key.startsWith(`${name}axis.range`)));
    for (const name of moved) zoom[name] = [...element.layout[`${name}axis`].range];
    if (moved.length) choose({ [zoomName(element.key)]: zoom });
  });
}

// A range means something only on the axis, and the scale, on which it was chosen.
const zoomName = (key) => `zoom ${xAxis().title} ${key}`;

function zoomOf(key) {
  const { x, y, isLog } = state[zoomName(key)] ?? {};
  return { x, y: !isLog === !state.log ? y : undefined };
}

const zoomOut = (keys) => choose(Object.fromEntries(keys.map((key) => [zoomName(key), null])));

function showTip(point, { clientX, clientY }) {
  const tip = document.getElementById("tip");
  const [first, ...rest] = point.data.tip(point).filter(Boolean);
  patch(tip, [h("b", first), rest.map((line) => h("div", line))]);
  tip.hidden = false;
  tip.style.borderLeftColor = point.data.marker?.color ?? "";
  tip.style.left = `${Math.max(clientX + 14 + tip.offsetWidth < innerWidth - 20 ? clientX + 14 : clientX - 14 - tip.offsetWidth, 0)}px`;
  tip.style.top = `${Math.min(clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
}

const hideTip = () => (document.getElementById("tip").hidden = true);

// A titled card for plots, with their buttons and any `control` of its own.
function plotCard(name, title, plots, { control, below }) {
  const keys = plots.map((view) => view.properties.key);
  const isEnlarged = Boolean(state[`enlarged ${name}`]);
  const button = (label, text, action) =>
    h("button", { key: label, title: label, ariaLabel: label, onclick: ({ target }) => action(target.closest(".card")) }, text);
  const save = (card) => Plotly.downloadImage(card.querySelector(".plot"), { filename: title, scale: 2, width: null, height: null });
  const enlarge = (card) => {
    choose({ [`enlarged ${name}`]: !isEnlarged });
    card.scrollIntoView({ block: "nearest" });
  };
  const buttons = [
    keys.some((key) => state[zoomName(key)]) && button("Zoom out", "zoom out", () => zoomOut(keys)),
    button("Save as a picture", "↓", save),
    button("Enlarge or shrink", "⤢", enlarge),
  ];
  const bar = h("div.bar", h("h3", title), control, buttons);
  return h("div.card", { key: name, "data-enlarged": isEnlarged }, bar, h("div.plots", plots), below);
}

// ---- Axes

const axisNames = () => [...new Set(["step", ...report.runs.flatMap((run) => Object.keys(run.axes))])];

// Plotly reads some HTML in its labels.
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

// The chosen x axis. `of(owner)` is a function of the step for a run or a group, if it has the axis.
function xAxis() {
  const name = axisNames().includes(state.axis) ? state.axis : "step";
  let [unit, title] = [1, name];
  if (name === "time") {
    const longest = Math.max(...report.runs.map((run) => run.axes.time.values.at(-1)));
    const units = [[86400, "days"], [3600, "hours"], [60, "minutes"], [1, "seconds"]];
    const [seconds, word] = units.find(([size]) => longest > 3 * size) ?? units[3];
    [unit, title] = [seconds, `${word} of running`];
  }
  const of = (owner) => (name === "step" ? (step) => step : owner.axes[name] && ((step) => interpolate(owner.axes[name], step) / unit));
  const where = (owner, step) => {
    const x = name !== "step" && of(owner)?.(step);
    const other = name === "time" ? `${Number(x.toPrecision(4))} ${title}` : `${name} ${amount(x)}`;
    return `step ${whole(step)}${typeof x === "number" ? `, ${other}` : ""}`;
  };
  return { name, title, of, where, layout: { title: { text: plain(title), standoff: 4 }, exponentformat: "B" } };
}

function interpolate({ steps, values }, step) {
  let [low, high] = [0, steps.length - 1];
  if (step >= steps[high]) return values[high];
  if (step <= steps[low]) return values[low];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (steps[middle] <= step) low = middle;
    else high = middle;
  }
  return values[low] + ((values[high] - values[low]) * (step - steps[low])) / (steps[high] - steps[low]);
}

// The lowest and the highest finite value. With none, the first is above the second.
function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return [low, high];
}

// An axis' range for values from `low` to `high`. Those that differ only by rounding are a constant,
// which plotly would either magnify or put on an axis of ±1, where a learning rate looks like 0.
function rangeOf([low, high], isLog) {
  if (low > high) return undefined;
  const isConstant = high - low <= 1e-13 * Math.abs(high);
  if (isLog) [low, high] = [Math.log10(low), Math.log10(high)];
  const margin = !isConstant ? high / 20 - low / 20 : isLog || !high ? 1 : Math.abs(high);
  return [low - margin, high + margin];
}

// Labels such as 2B, 3e-4 and 20ms.
function tickFormat([low, high], isTime) {
  const size = Math.max(-low, high);
  if (isTime) return { ticksuffix: "s", exponentformat: size < 1000 ? "SI" : "none", minexponent: 1 };
  return { exponentformat: size >= 1000 && size < 1e15 && !(low > 0 && low < 1e-3) ? "B" : "e" };
}

const orGap = (value) => (Number.isFinite(value) ? value : null);
const translucent = (color, alpha) => color + Math.round(alpha * 255).toString(16).padStart(2, "0");

// A filled outline around each stretch in which both edges are finite.
function band(xs, lows, highs, color, alpha) {
  const stretches = [[]];
  xs.forEach((_, i) => (Number.isFinite(lows[i] + highs[i]) ? stretches.at(-1).push(i) : stretches.push([])));
  const around = (out, back) => stretches.flatMap((places) => [...places.map((i) => out[i]), ...places.map((i) => back[i]).reverse(), null]);
  return { x: around(xs, xs), y: around(lows, highs), mode: "lines", line: { width: 0 }, fill: "toself", fillcolor: translucent(color, alpha) };
}

// Marks sit in a strip above the curves, on an axis of their own, where a log scale cannot hide them.
const MARKS = {
  restart: { symbol: "triangle-right", colour: "muted", height: 0.1 },
  alert: { symbol: "triangle-down", colour: "warn", height: 0.8 },
  "not finite": { symbol: "x", colour: "bad", height: 0.1 },
  failure: { symbol: "square", colour: "bad", height: 0.8 },
};
const MARK_AXIS = { domain: [0.93, 1], range: [0, 1], visible: false, fixedrange: true };

// Each mark is a kind, a step and a text. `owner` is a run or a group.
function markTraces(owner, marks, x) {
  return Object.entries(MARKS).flatMap(([name, { symbol, colour, height }]) => {
    const own = marks.filter(([kind]) => kind === name);
    const tip = ({ pointIndex }) => {
      const here = marks.filter(([, step]) => step === own[pointIndex][1]); // they hide one another
      return [...here.slice(0, 4).map(([, , text]) => cut(text, 200)), x.where(owner, here[0][1]), isSeveral() && owner.name];
    };
    const marker = { symbol, size: 8, color: style(isSeveral() ? paletteName((owner.group ?? owner).place) : colour) };
    const place = { x: own.map(([, step]) => x.of(owner)(step)), y: own.map(() => height), yaxis: "y2" };
    return own.length ? { name, ...place, mode: "markers", cliponaxis: false, marker, tip } : [];
  });
}

const restartLine = (at, color) => ({ type: "line", yref: "paper", x0: at, x1: at, y0: 0, y1: 1, opacity: 0.5, line: { color, width: 1, dash: "3px,3px" } });
