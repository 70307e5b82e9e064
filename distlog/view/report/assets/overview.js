// Status and causes, the tables of runs, where the time went, and alerts.

const STATUS_ORDER = ["failed", "crashed", "killed", "diverged", "terminated", "interrupted", "waiting", "running", "finished"];

// A cause is a line and any stack. With several runs, each run's first cause stands for the rest.
function causeLine(run, [line, detail], place) {
  const title = [isSeveral() && !place && [runName(run), " ", badge(run.status), " "], h("b", place > 0 && "Also: ", line)];
  if (!detail) return h("div.bare", title);
  // A traceback ends with what matters, and a fatal stack begins with it.
  const stack = h(detail.startsWith("Traceback") ? "div.stack.from-end" : "div.stack", h("pre", detail));
  return fold(`cause ${place} ${run.directory}`, title, stack, !isSeveral() && !place);
}

function causesCard(runs) {
  const broken = runs.filter((run) => run.causes.length);
  const lines = (run) => h("div", { key: run.directory }, run.causes.map((cause, place) => causeLine(run, cause, place)));
  return broken.length > 0 && h("div.card.cause", limited("causes", "div", broken, 3, lines));
}

function warningsCard(runs) {
  const all = runs.flatMap((run) => run.warnings.map((text) => [run, text]));
  const line = ([run, text]) => h("div", isSeveral() && [runName(run), ": "], text);
  return all.length > 0 && h("div.card.warnings", limited("warnings", "div", all, isSeveral() ? 2 : 4, line));
}

function overviewSection() {
  const [runs, [first]] = [shownRuns(), report.runs];
  const words = [...new Set([...STATUS_ORDER, ...runs.map((run) => run.status)])];
  const tally = words.map((word) => [word, runs.filter((run) => run.status === word).length]).filter(([, number]) => number);
  const facts = isSeveral()
    ? tally.map(([word, number]) => badge(word, `${number} ${word}`))
    : [badge(first.status), h("span", [first.statusNote, ...first.facts, first.duration[1]].filter(Boolean).join(" · "))];
  const some = runs.length < report.runs.length ? `${runs.length} of ` : "";
  const best = shownGroups().find((group) => group.best);
  const charts = report.main.flatMap((key) => report.curves.filter((chart) => chart.key === key));
  return [
    h("div.bar", h("h1", some, report.title), facts, best && h("span.best", "★ Best: ", groupSwatch(best), h("b", best.name), `, ${best.best}`)),
    causesCard(runs),
    warningsCard(runs),
    limited("main", "div.cards.filled", charts, 6, (chart) => curveCard("overview", chart)),
    report.unmatched.length > 0 && h("div.card", `No key matches ${report.unmatched.join(" or ")}.`),
    !report.curves.length && h("div.card", "No values have been logged."),
  ];
}

// For each headline key, its last, lowest and highest value. Each is a number, a text and a hint.
function withResults(name, columns, items, first = "last") {
  const results = report.main.flatMap((key, place) => [first, "lowest", "highest"].map((title, end) => ({
    title,
    name: `${title} ${key}`,
    kind: ".number",
    value: (item) => item.results[place][end]?.[0],
    cell: (item) => item.results[place][end]?.[1] ?? "–",
    hint: (item) => item.results[place][end]?.[2],
  })));
  const above = h("tr", columns.map(() => h("th")), report.main.map((key) => h("th", { colSpan: 3 }, key)));
  return table(name, [...columns, ...results], items, results.length > 0 && above);
}

const star = (group) => group.best && h("span.star", { title: `The best, ${group.best}` }, " ★");

function runsTable() {
  const settings = report.differing.map(([name, short]) => {
    const value = (run) => run.config.find((pair) => pair[0] === name)?.[1];
    const title = ["run", "status", "steps", "time"].includes(name) ? `config.${name}` : name;
    return { title, kind: ".short", cell: (run) => short[run.place], hint: value, value };
  });
  const columns = [
    { title: "run", cell: (run) => [runName(run), !report.isGrouped && star(run.group)], value: (run) => run.name },
    { title: "status", cell: (run) => badge(run.status), hint: (run) => run.statusNote, value: (run) => run.status },
    { title: "steps", kind: ".number", cell: (run) => whole(run.step), hint: (run) => run.facts.join(", "), value: (run) => run.step },
    { title: "time", kind: ".number", cell: (run) => run.duration[1], value: (run) => run.duration[0] },
  ];
  return withResults("runs", [...columns, ...settings], shownRuns());
}

function groupsTable() {
  const broken = (group) => group.runs.filter((run) => run.isBroken).map((run) => [" ", h("span", { title: run.name }, badge(run.status))]);
  const columns = [
    { title: "group", cell: (group) => [groupSwatch(group), group.name, star(group)], hint: (group) => group.id, value: (group) => group.name },
    { title: "runs", cell: (group) => [whole(group.runs.length), broken(group)], value: (group) => group.runs.length },
  ];
  return withResults("groups", columns, shownGroups(), "last, mean ± std");
}

const runColumn = () => (isSeveral() ? [{ title: "run", cell: ({ run }) => runName(run), value: ({ run }) => run.name }] : []);

function attemptsTable() {
  const attempts = shownRuns().flatMap((run) => run.attempts.map((attempt) => ({ run, ...attempt })));
  const optional = (title, field) => (attempts.some((one) => one[field]) ? [{ title, kind: ".prose", cell: (one) => one[field] }] : []);
  const columns = [
    { title: "attempt", cell: (one) => `${one.number}` },
    { title: "status", cell: (one) => badge(one.status) },
    { title: "trained", cell: (one) => one.steps },
    { title: "ranks", kind: ".number", cell: (one) => whole(one.ranks) },
    ...optional("on", "hosts"),
    { title: "started", cell: (one) => when(one.started) },
    { title: "time", kind: ".number", cell: (one) => one.duration },
    ...optional("config changed", "changes"),
    ...optional("cause", "cause"),
  ];
  return table("attempts", [...runColumn(), ...columns], attempts);
}

function runsSection() {
  const [first] = report.runs;
  const shared = first.config.filter(([name]) => !report.differing.some(([other]) => other === name));
  const settings = shared.map(([name, value]) => h("div", h("span.note", `${name}: `), cut(value, 2000)));
  const folded = (title, isOpen, content) => h("div.fold", fold(title, title, h("div.card", content), isOpen));
  const lacksRanks = shownRuns().some((run) => run.results.some(([last]) => last?.[1].startsWith("○")));
  const hasChanges = report.runs.some((run) => run.attempts.some((attempt) => attempt.changes));
  return [
    heading(isSeveral() ? "Runs" : "Run", note(isSeveral() && "Click a heading to sort. ", lacksRanks && "○ is from a row that lacks ranks.")),
    report.isGrouped ? [h("div.card", groupsTable()), folded("Each run", false, runsTable())] : h("div.card", runsTable()),
    folded("Attempts", hasChanges || (!isSeveral() && first.attempts.length > 1), attemptsTable()),
    shared.length > 0 && folded(isSeveral() ? "Shared config" : "Config", !isSeveral() && shared.length <= 30, h("div.config", settings)),
  ];
}

function timeSection() {
  const runs = shownRuns();
  const names = [...new Set(runs.flatMap((run) => run.spent.map(([name]) => name)))];
  const phases = names.filter((name) => name.startsWith("phase/"));
  const fixed = { training: "c0", data: "c1", repeated: "bad", down: "c7", other: "c8" };
  const colour = (name) => fixed[name] ?? paletteName([2, 4, 5, 6, 3, 9][phases.indexOf(name) % 6]);
  const meanings = { data: "waiting for data", repeated: "repeated after a restart", down: "down between attempts" };
  const label = (name) => meanings[name] ?? name;
  const line = (run) => {
    const part = ([name, seconds, text]) => {
      const percent = `${((100 * seconds) / run.duration[0]).toFixed(1)}%`;
      const look = { title: `${label(name)}: ${text}, ${percent}`, style: `width: ${percent}; background: var(--${colour(name)})` };
      return h("span", look, seconds > 0.05 * run.duration[0] && percent);
    };
    const advice = run.advice && h("p", h("b", "Most worth fixing: "), run.advice);
    return [h("span", run.name), h("div.parts", run.spent.map(part)), h("span.number", run.duration[1]), advice];
  };
  const key = (name) => {
    const own = runs.length === 1 && `: ${runs[0].spent.find((part) => part[0] === name)[2]}`;
    return h("span.note", swatch(colour(name)), label(name), own);
  };
  const ordered = ["training", "data", ...phases, "repeated", "down", "other"].filter((name) => names.includes(name));
  return [heading("Where the time went", ordered.map(key)), h("div.card.spent", runs.map(line))];
}

function alertsSection() {
  const alerts = shownRuns().flatMap((run) => run.alerts.map((alert) => ({ run, ...alert })));
  const missing = shownRuns().reduce((sum, run) => sum + run.alertCount - run.alerts.length, 0);
  const message = ({ run, time, text, remark }) => {
    const [line, ...rest] = text.trimEnd().split("\n");
    return [remark && note(remark), rest.length ? fold(`alert ${time} ${run.directory}`, line, h("pre", rest.join("\n"))) : line];
  };
  const columns = [
    ...runColumn(),
    { title: "when", cell: (one) => when(one.time), value: (one) => one.time },
    { title: "step", kind: ".number", cell: (one) => whole(one.step), value: (one) => one.step },
    { title: "kind", cell: (one) => one.kind, value: (one) => one.kind },
    { title: "message", kind: ".prose", cell: message },
  ];
  return [
    heading("Alerts", missing > 0 && note(`${whole(missing)} more, from the middle of a run, are in events.jsonl.`)),
    lazy("div.card", "alerts", () => (alerts.length ? table("alerts", columns, alerts) : "None.")),
  ];
}
