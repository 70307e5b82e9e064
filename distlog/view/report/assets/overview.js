// Status, causes, the table of runs, where the time went, and alerts.

const STATUS_ORDER = ["crashed", "killed", "terminated", "interrupted", "running", "finished"];

function causeCard(run) {
  const cause = ([line, detail], place) => {
    const title = [isSeveral && !place && [runName(run), " ", status(run.status), " "], make("b", place ? "Also: " : "", line)];
    if (!detail) return make("div", title);
    const stack = make("pre", detail);
    const fold = make("details", { open: !isSeveral && !place }, make("summary", title), stack);
    // A traceback ends with what matters, and a fatal stack begins with it.
    if (detail.startsWith("Traceback")) fold.ontoggle = () => (stack.scrollTop = stack.scrollHeight);
    return fold;
  };
  return make("div.card.cause", run.causes.map(cause));
}

function showOverview() {
  const [first] = runs;
  const words = [...new Set([...STATUS_ORDER, ...runs.map((run) => run.status)])];
  const tally = words.map((word) => [word, runs.filter((run) => run.status === word).length]);
  const title = isSeveral ? `${runs.length} runs` : first.name;
  const facts = isSeveral
    ? tally.map(([word, number]) => number > 0 && status(word, `${number} ${word}`))
    : [status(first.status), make("span", [first.statusNote, ...first.facts, first.duration[1]].filter(Boolean).join(" · "))];
  const charts = report.main.flatMap((key) => report.curves.filter((chart) => chart.key === key));
  document.title = `${title} · distlog`;
  refill(
    byId("overview"),
    make("div.bar", make("h1", title), facts),
    limited(make("div"), runs.filter((run) => run.causes.length), 3, causeCard),
    make("div.cards.filled", charts.map(curveCard)),
    !report.curves.length && make("div.card", "No values have been logged."),
  );
}

// Each column has a `title`, a `cell(item)` and, if it can be sorted, a `value(item)`.
function table(columns, items, topRow) {
  const body = make("tbody");
  const showRows = (ordered) => fill(body, ordered.map((item) => make("tr", columns.map((column) => {
    const content = column.cell(item);
    return make(`td${column.kind ?? ""}`, { title: column.hint?.(item) ?? "" }, content);
  }))));
  const headers = columns.map((column) => make(`th${column.kind ?? ""}${column.value ? ".sortable" : ""}`, column.title));
  columns.forEach(({ value }, place) => {
    headers[place].onclick = value && (() => {
      const sign = headers[place].ariaSort === "ascending" ? -1 : 1;
      headers.forEach((header) => (header.ariaSort = null));
      headers[place].ariaSort = sign > 0 ? "ascending" : "descending";
      const compare = (a, b) => (isNaN(a - b) ? `${a}`.localeCompare(`${b}`, "en", { numeric: true }) : a - b);
      const known = items.filter((item) => value(item) != null).sort((a, b) => sign * compare(value(a), value(b)));
      showRows([...known, ...items.filter((item) => value(item) == null)]);
    });
  });
  showRows(items);
  return make("div.scroll", make("table", make("thead", topRow, make("tr", headers)), body));
}

function runsTable() {
  const setting = (run, name) => run.config.find((pair) => pair[0] === name)?.[1];
  const results = report.main.flatMap((_, key) => ["last", "lowest", "highest"].map((title, end) => ({
    title,
    kind: ".number",
    cell: (run) => run.results[key]?.[end][1] ?? "–",
    hint: (run) => run.results[key] && `at step ${whole(run.results[key][end][2])}`,
    value: (run) => run.results[key]?.[end][0],
  })));
  const columns = [
    { title: "run", kind: ".short", cell: runName, value: (run) => run.name },
    {
      title: "status",
      cell: (run) => [status(run.status), run.statusNote ? note("then evaluated") : null],
      hint: (run) => run.statusNote,
      value: (run) => run.status,
    },
    { title: "steps", kind: ".number", cell: (run) => whole(run.step), hint: (run) => run.facts.join(", "), value: (run) => run.step },
    { title: "time", kind: ".number", cell: (run) => run.duration[1], value: (run) => run.duration[0] },
    ...report.differing.map((name) => {
      const value = (run) => setting(run, name);
      const title = ["run", "status", "steps", "time"].includes(name) ? `config.${name}` : name;
      return { title, kind: ".short", cell: (run) => value(run) ?? "–", hint: value, value };
    }),
  ];
  const above = make("tr", columns.map(() => make("th")), report.main.map((key) => make("th", { colSpan: 3 }, key)));
  return table([...columns, ...results], runs, results.length > 0 && above);
}

const runColumn = isSeveral ? [{ title: "run", kind: ".short", cell: ({ run }) => runName(run) }] : [];

function attemptsTable() {
  const attempts = runs.flatMap((run) => run.attempts.map((attempt) => ({ run, ...attempt })));
  const columns = [
    { title: "attempt", cell: (one) => `${one.number}` },
    { title: "status", cell: (one) => status(one.status) },
    { title: "trained", cell: (one) => one.steps },
    { title: "ranks", kind: ".number", cell: (one) => whole(one.ranks) },
    { title: "started", cell: (one) => when(one.started) },
    { title: "time", kind: ".number", cell: (one) => one.duration },
    { title: "cause", kind: ".prose", cell: (one) => one.cause },
  ];
  return table([...runColumn, ...columns], attempts);
}

function showRuns() {
  const shared = runs[0].config.filter(([name]) => !report.differing.includes(name));
  const settings = shared.map(([name, value]) => make("div", make("span.note", `${name}: `), cut(value, 2000)));
  const fold = (title, open, content) => make("details.fold", { open }, make("summary", title), make("div.card", content));
  fill(
    byId("runs"),
    heading(isSeveral ? "Runs" : "Run", isSeveral && note("Click a heading to sort.")),
    make("div.card", runsTable()),
    shared.length > 0 &&
      fold(isSeveral ? "Shared config" : "Config", !isSeveral && shared.length <= 30, make("div.config", settings)),
    fold("Attempts", !isSeveral && runs[0].attempts.length > 1, attemptsTable()),
  );
}

function showTime() {
  const names = [...new Set(runs.flatMap((run) => run.spent.map(([name]) => name)))];
  const phases = names.filter((name) => name.startsWith("phase/"));
  const fixed = { training: palette(0), data: palette(1), repeated: style("bad"), down: palette(7), other: palette(8) };
  const colourOf = (name) => fixed[name] ?? palette([2, 4, 5, 6, 3, 9][phases.indexOf(name) % 6]);
  const meanings = { data: "waiting for data", repeated: "repeated after a restart", down: "down between attempts" };
  const label = (name) => meanings[name] ?? name;
  const line = (run) => {
    const percent = (seconds) => `${((100 * seconds) / run.duration[0]).toFixed(1)}%`;
    const part = ([name, seconds, text]) => make(
      "span",
      { title: `${label(name)}: ${text}, ${percent(seconds)}`, style: `width: ${percent(seconds)}; background: ${colourOf(name)}` },
      seconds > 0.05 * run.duration[0] && percent(seconds),
    );
    return [
      make("span", run.name),
      make("div.parts", run.spent.map(part)),
      make("span.number", run.duration[1]),
      run.advice && make("p", make("b", "Most worth fixing: "), run.advice),
    ];
  };
  const key = (name) => {
    const own = !isSeveral && `: ${runs[0].spent.find((part) => part[0] === name)[2]}`;
    return make("span.note", swatch(colourOf(name)), label(name), own);
  };
  const ordered = ["training", "data", ...phases, "repeated", "down", "other"].filter((name) => names.includes(name));
  fill(byId("time"), heading("Where the time went", ordered.map(key)), make("div.card.spent", shownRuns().map(line)));
}

function showAlerts() {
  const alerts = shownRuns().flatMap((run) => run.alerts.map(([step, kind, text, time]) => ({ run, step, kind, text, time })));
  const missing = shownRuns().reduce((sum, run) => sum + run.alertCount - run.alerts.length, 0);
  const message = ({ text }) => {
    const [line, ...rest] = text.trimEnd().split("\n");
    return rest.length ? make("details", make("summary", line), make("pre", rest.join("\n"))) : line;
  };
  const columns = [
    { title: "when", cell: (one) => when(one.time), value: (one) => one.time },
    { title: "step", kind: ".number", cell: (one) => whole(one.step), value: (one) => one.step },
    { title: "kind", cell: (one) => one.kind, value: (one) => one.kind },
    { title: "message", kind: ".prose", cell: message },
  ];
  refill(
    byId("alerts"),
    heading("Alerts", missing > 0 && note(`${whole(missing)} more, from the middle of a run, are in events.jsonl.`)),
    lazily(make("div.card"), (card) => fill(card, alerts.length ? table([...runColumn, ...columns], alerts) : "None.")),
  );
}
