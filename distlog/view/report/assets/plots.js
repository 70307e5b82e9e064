// Drawing only what is in view, and what all plots share.

const inView = new Set();
const stale = new Set();
let isDrawing = false;
const plotlyIsLoaded = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

const watcher = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) {
        inView.add(target);
        if (!target.isDrawn) redraw([target]);
      } else {
        inView.delete(target);
        if (!target.isConnected) forget(target);
      }
    }
    // Plots out of view keep their zoom, until there are so many that the page would slow down.
    const drawn = [...document.querySelectorAll(".js-plotly-plot")];
    if (drawn.length > 60) drawn.filter((plot) => !inView.has(plot)).forEach(release);
  },
  { rootMargin: "150px" },
);

const resizes = new ResizeObserver((entries) => {
  const plots = entries.map((entry) => entry.target).filter((plot) => plot.layout && plot.clientWidth);
  redraw(plots.filter((plot) => plot.layout.width !== plot.clientWidth || plot.layout.height !== plot.clientHeight));
});

function release(element) {
  if (element.data) Plotly.purge(element);
  element.classList.remove("js-plotly-plot");
  element.isDrawn = false;
}

function forget(element) {
  watcher.unobserve(element);
  resizes.unobserve(element);
  inView.delete(element);
  release(element);
}

// `draw(element)` runs when the element comes into view, and again after `redraw`.
function lazily(element, draw) {
  element.classList.add("lazy");
  watcher.observe(Object.assign(element, { draw }));
  return element;
}

async function redraw(elements = document.querySelectorAll(".lazy.plot")) {
  for (const element of elements) {
    element.isDrawn = false;
    stale.add(element);
  }
  if (isDrawing) return;
  isDrawing = true;
  await plotlyIsLoaded;
  for (const element of stale) {
    stale.delete(element);
    if (!inView.has(element)) continue;
    element.isDrawn = true;
    try {
      await element.draw(element);
    } catch (error) {
      reportError(error); // and the others are still drawn
    }
    await new Promise(setTimeout); // lets the page answer between plots
  }
  isDrawing = false;
}

function refill(section, ...children) {
  section.querySelectorAll(".lazy").forEach(forget);
  fill(section, ...children);
}

// Plotly reads some HTML in its labels. Text goes into templates only through %{text} and the like.
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const cut = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

function plot(element, traces, layout) {
  const axis = { gridcolor: style("grid"), linecolor: style("line"), zeroline: false, automargin: true };
  const buttons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  resizes.observe(element);
  return Plotly.react(
    element,
    traces,
    {
      width: element.clientWidth,
      height: element.clientHeight,
      margin: { l: 44, r: 8, t: 10, b: 24 },
      paper_bgcolor: style("card"),
      plot_bgcolor: style("card"),
      font: { family: "system-ui, sans-serif", size: 11, color: style("muted") },
      hoverlabel: { bgcolor: style("card"), bordercolor: style("line"), font: { color: style("text") }, align: "left" },
      modebar: { bgcolor: style("card"), color: style("muted"), activecolor: style("text") },
      showlegend: false,
      ...layout,
      xaxis: { ...axis, showline: true, ...layout.xaxis },
      yaxis: { ...axis, exponentformat: "e", ticklabelstandoff: 3, ...layout.yaxis },
    },
    { displaylogo: false, showTips: false, modeBarButtons: buttons },
  );
}

// The chosen x axis: its layout, and for each run a function of the step, or null if it has none.
function xAxis() {
  const name = byId("axis").value;
  const layout = { title: { text: plain(name), standoff: 4 }, uirevision: name };
  if (name === "step") return { name, layout, of: () => (step) => step };
  let unit = 1;
  if (name === "time") {
    const longest = Math.max(...runs.map((run) => run.axes.time.values.at(-1)));
    const units = [[86400, "days"], [3600, "hours"], [60, "minutes"], [1, "seconds"]];
    const [seconds, word] = units.find(([size]) => longest > 3 * size) ?? units[3];
    [unit, layout.title.text] = [seconds, `${word} of running`];
  } else layout.exponentformat = "B";
  return { name, layout, of: (run) => run.axes[name] && ((step) => interpolate(run.axes[name], step) / unit) };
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

// A titled card for plots, with a button that widens it.
function plotCard(title, ...children) {
  const button = make("button", { title: "Enlarge or shrink", ariaLabel: "Enlarge or shrink" }, "⤢");
  const card = make("div.card", make("div.bar", make("h3", title), button), ...children);
  button.onclick = () => {
    card.classList.toggle("enlarged");
    card.scrollIntoView({ block: "nearest" });
  };
  return card;
}
