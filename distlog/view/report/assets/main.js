// The whole page: the bar at the top, the sections in their order, and following a live report.

function sections() {
  const runs = ["runs", isSeveral() ? "Runs" : "Run", runsSection];
  const samples = report.samples.length > 0 && ["samples", "Media", samplesSection];
  return [
    ["overview", "Overview", overviewSection],
    ...(isSeveral() ? [runs, samples] : [samples, runs]),
    report.curves.length > 0 && ["curves", "Curves", curvesSection],
    report.runs.some((run) => run.heatMaps.length) && ["ranks", "Ranks", ranksSection],
    ["time", "Time", timeSection],
    report.distributions.length > 0 && ["distributions", "Distributions", distributionsSection],
    ["alerts", "Alerts", alertsSection],
  ].filter(Boolean);
}

function legend() {
  const hide = (isHidden) => choose({ hidden: report.groups.filter(isHidden).map((group) => group.id) });
  const button = (group) => h(
    "button",
    {
      key: group.id,
      title: `${group.id}\nClick to hide or show it. Double-click to show it alone, or all again.`,
      ariaPressed: isShown(group),
      onclick: () => hide((other) => isShown(other) === (other === group)),
      ondblclick: () => {
        const wasAlone = report.groups.every((other) => isShown(other) === (other === group));
        hide((other) => !wasAlone && other !== group);
      },
    },
    groupSwatch(group),
    group.name,
    star(group),
  );
  return h("div", { id: "legend" }, report.groups.map(button));
}

function search({ target }) {
  choose({ search: target.value });
  const found = document.querySelector(":is(#samples, #curves, #ranks, #distributions) :is(.card, .distribution)");
  if (target.value) (found?.closest("section") ?? document.getElementById("curves"))?.scrollIntoView();
}

function controls() {
  const input = (id, properties) => h("input", { id, autocomplete: "off", ...properties });
  const checkbox = (id, checked) => input(id, { type: "checkbox", checked, oninput: ({ target }) => choose({ [id]: target.checked }) });
  const smooth = ({ target }) => choose({ smoothing: Number(target.value) });
  return [
    input("search", { type: "search", placeholder: "Search: loss, val/*", ariaLabel: "Search keys", value: state.search ?? "", oninput: search }),
    h("label", "x", menu("axis", "x axis", axisNames().map((name) => [name, name]), xAxis().name)),
    h("label", checkbox("log", Boolean(state.log)), "log y"),
    h("label", "smooth", input("smoothing", { type: "range", value: state.smoothing ?? 0, oninput: smooth })),
    h("label", { title: "A faint line for the rank that was slowest, or had the highest value" }, checkbox("worst", showsWorst()), "worst rank"),
  ];
}

function render() {
  const links = h("span", { id: "links" }, sections().map(([id, title]) => h("a", { href: `#${id}` }, title)));
  const time = new Date(report.written * 1000).toLocaleTimeString();
  const live = report.isLive && h("span.live", { title: "The page follows the file. This is when it last changed." }, badge("running", `live · ${time}`));
  patch(document.querySelector("nav"), [h("div.bar", links, live, controls()), isSeveral() && legend()]);
  patch(document.querySelector("main"), [
    sections().map(([id, , section]) => h("section", { key: id, id }, section())),
    h("footer", `Written by distlog ${report.version} on ${when(report.written)}.`),
  ]);
  document.title = `${report.title} · distlog`;
  drawPlots();
}

// A page on file:// may not fetch, but it may open its own file in a frame. That copy answers with
// its blocks, or with null if the file is as it was: see page.html.
function askTheFile() {
  const frame = Object.assign(document.createElement("iframe"), { hidden: true, name: `distlog ${report.written}` });
  frame.src = `${location.pathname}?${Date.now()}`;
  return new Promise((resolve) => {
    onmessage = ({ source, data }) => source === frame.contentWindow && resolve(data);
    setTimeout(resolve, 20_000); // the file may be gone for now
    document.body.append(frame);
  }).finally(() => frame.remove());
}

async function follow() {
  while (report.isLive) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    const texts = !document.hidden && (await askTheFile());
    if (!texts || document.querySelector(":active")) continue; // or a drag would be cut short
    if (JSON.parse(texts.at(-1)).version !== report.version) return location.reload();
    load(texts);
    render();
  }
}

load(blockTexts());
restore();
render();
follow();
dark.onchange = render;
addEventListener("scroll", hideTip);
document.getElementById("large").onclick = ({ currentTarget }) => currentTarget.close();
const bar = document.querySelector("nav");
new ResizeObserver(() => {
  document.documentElement.style.setProperty("--bar", `${bar.offsetHeight + 14}px`);
  drawPlots();
}).observe(bar);
