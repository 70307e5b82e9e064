// The bar at the top, and what each of its controls redraws.

function showLegend() {
  const button = (run) => make("button", {
    title: "Click to hide or show this run. Double-click to show it alone, or all again.",
    onclick: () => choose((other) => other.shown !== (other === run)),
    ondblclick: () => {
      const wasAlone = runs.every((other) => other.shown === (other === run));
      choose((other) => wasAlone || other === run);
    },
  }, swatch(colour(run), isDashed(run)), run.name);
  const buttons = runs.map(button);
  const mark = () => runs.forEach((run) => (buttons[run.place].ariaPressed = run.shown));
  function choose(isShown) {
    runs.forEach((run) => (run.shown = isShown(run)));
    mark();
    [showTime, showDistributions, showSamples, showAlerts, redraw].forEach((update) => update());
  }
  mark();
  fill(byId("legend"), buttons).hidden = !isSeveral;
}

const SEARCHED = [showCurves, showRanks, showDistributions, showSamples];
const showAll = () => [showLegend, showOverview, showRuns, ...SEARCHED, showTime, showAlerts].forEach((show) => show());

function soon(action) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, 150);
  };
}

for (const name of ["curves", "distributions", "samples"]) byId(name).hidden = !report[name].length;
byId("ranks").hidden = runs.every((run) => run.attempts.every((attempt) => attempt.ranks === 1));
const sections = [...document.querySelectorAll("section:not([hidden])")];
fill(byId("links"), sections.map((section) => make("a", { href: `#${section.id}` }, section.dataset.link)));
const axes = new Set(["step", ...runs.flatMap((run) => Object.keys(run.axes))]);
fill(byId("axis"), [...axes].map((name) => make("option", { value: name }, name)));
fill(document.querySelector("footer"), `Written by distlog ${report.version} on ${when(report.written)}. It does not update.`);

byId("worst").checked = !isSeveral;
for (const id of ["axis", "log", "smoothing", "worst"]) byId(id).oninput = () => redraw();
byId("search").oninput = soon(() => {
  SEARCHED.forEach((show) => show());
  const found = document.querySelector(":is(#curves, #ranks, #distributions, #samples) .card");
  if (byId("search").value) (found?.closest("section") ?? byId("curves")).scrollIntoView();
});
byId("enlarged").onclick = () => byId("enlarged").close();
const bar = document.querySelector("nav");
new ResizeObserver(() => (document.documentElement.style.scrollPaddingTop = `${bar.offsetHeight + 14}px`)).observe(bar);
matchMedia("(prefers-color-scheme: dark)").onchange = showAll;
showAll();
