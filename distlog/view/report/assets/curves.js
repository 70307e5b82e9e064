// One chart for each key, with the runs overlaid.

// A moving average that forgets over `reach` steps, whatever their spacing. It runs forwards and
// backwards, so that the curve does not lag.
function smoothed({ steps, values }, reach) {
  const places = values.map((_, i) => i).filter((i) => Number.isFinite(values[i]));
  const [sums, weights] = [values.map(() => 0), values.map(() => 0)];
  for (const order of [places, [...places].reverse()]) {
    let [sum, weight, previous] = [0, 0, steps[order[0]]];
    for (const i of order) {
      const kept = Math.exp(-Math.abs(steps[i] - previous) / reach);
      [sum, weight, previous] = [sum * kept + values[i], weight * kept + 1, steps[i]];
      sums[i] += sum - values[i] / 2;
      weights[i] += weight - 1 / 2;
    }
  }
  return { steps, values: sums.map((sum, i) => sum / weights[i]) };
}

function lineTrace(run, toX, points, label, more) {
  const { steps, values, ranks, at } = points;
  const where = (step, i) =>
    `step ${Math.round(at?.[i] >= 0 ? at[i] : step)}${ranks?.[i] >= 0 ? `, rank ${ranks[i]}` : ""}`;
  return {
    name: plain(label),
    x: steps.map(toX),
    y: values.map((value) => (Number.isFinite(value) ? value : null)),
    text: steps.map(where),
    mode: values.length <= 30 ? "lines+markers" : "lines",
    marker: { size: 5, color: colour(run) },
    line: { color: colour(run), width: 1.5, dash: isDashed(run) ? "5px,2px" : "solid" },
    hovertemplate: "<b>%{y:.6~g}</b> at %{text}<br>%{fullData.name}<extra></extra>",
    ...more,
  };
}

function linesOf(run, toX, key, points, reach) {
  const label = isSeveral ? run.name : key;
  const traces = [lineTrace(run, toX, points, label)];
  if (reach) {
    Object.assign(traces[0], { opacity: 0.25 / Math.sqrt(shownRuns().length), hoverinfo: "skip", hovertemplate: null });
    traces.push(lineTrace(run, toX, smoothed(points.means ?? points, reach), `${label}, smoothed`));
  }
  const isFinite = (i) => Number.isFinite(points.values[i]);
  const alone = (list) => list.filter((_, i) => isFinite(i) && !isFinite(i - 1) && !isFinite(i + 1));
  const unreached = { steps: alone(points.steps), values: alone(points.values) }; // by any line
  if (unreached.steps.length && points.steps.length > 30) traces.push(lineTrace(run, toX, unreached, label, { mode: "markers" }));
  if (points.worst && byId("worst").checked && !reach) {
    const thin = { opacity: 0.35, line: { color: colour(run), width: 1 } };
    traces.unshift(lineTrace(run, toX, points.worst, `${label}, worst rank`, thin));
  }
  return traces;
}

// Marks sit in a strip above the curves, on an axis of their own, where a log scale cannot hide them.
function marksOf(run, toX, { steps, values }) {
  const odd = steps.map((step, i) => [step, values[i]]).filter(([, value]) => !Number.isFinite(value));
  const kinds = [
    ["restart", "triangle-right", style("muted"), run.restarts.map((step) => [step, "restart"])],
    ["alert", "triangle-down", style("warn"), run.alerts.map(([step, kind, text]) => [step, `${kind}: ${text}`])],
    ["not finite", "x", style("bad"), odd],
  ];
  const describe = ([step, text]) =>
    [cut(`${text}`.split("\n")[0], 70), `${isSeveral ? `${run.name}, ` : ""}step ${step}`].map(plain).join("<br>");
  return kinds.filter((kind) => kind[3].length).map(([name, symbol, color, marks]) => ({
    name,
    x: marks.map(([step]) => toX(step)),
    y: marks.map(() => (name === "not finite" ? 0.2 : 0.8)),
    text: marks.map(describe),
    yaxis: "y2",
    mode: "markers",
    cliponaxis: false,
    marker: { symbol, size: 8, color: isSeveral ? colour(run) : color },
    hovertemplate: "%{text}<extra></extra>",
  }));
}

function drawCurves(element, chart, remark) {
  const [lines, x] = [block(chart.block), xAxis()];
  const having = shownRuns().filter((run) => lines[run.place]);
  const drawn = having.filter(x.of);
  const ends = drawn.flatMap((run) => [lines[run.place].steps[0], lines[run.place].steps.at(-1)]);
  const reach = (byId("smoothing").value / 100) ** 2 * 0.05 * (Math.max(...ends) - Math.min(...ends));
  const traces = drawn.flatMap((run) => linesOf(run, x.of(run), chart.key, lines[run.place], reach));
  traces.sort((a, b) => (a.opacity ?? 1) - (b.opacity ?? 1)); // faint lines go behind
  const values = traces.flatMap((trace) => trace.y).filter((value) => value !== null);
  const isLog = byId("log").checked && values.some((value) => value > 0);
  const marks = drawn.flatMap((run) => marksOf(run, x.of(run), lines[run.place]));
  const restarts = drawn.flatMap((run) => run.restarts.map((step) => [run, x.of(run)(step)]));
  fill(
    remark,
    drawn.some((run) => lines[run.place].worst) && byId("worst").checked && !reach && "The faint line is the worst rank. ",
    drawn.length < having.length && `${count(having.length - drawn.length, "run")} without ${x.name} left out. `,
    byId("log").checked && values.some((value) => value <= 0) &&
      (isLog ? "Values up to 0 are off the log scale." : "No value is above 0, so the scale is linear."),
  );
  // Plotly would give a constant, such as a learning rate, an axis of ±1, on which it looks like 0.
  const isConstant = !isLog && values[0] && values.every((value) => value === values[0]);
  return plot(element, [...traces, ...marks], {
    uirevision: "kept",
    hovermode: "closest",
    hoverdistance: 40,
    xaxis: x.layout,
    yaxis: {
      type: isLog ? "log" : "linear",
      minorloglabels: "complete",
      uirevision: `${isLog} ${isConstant && values[0]}`,
      ...(isConstant && { range: [Math.min(0, 2 * values[0]), Math.max(0, 2 * values[0])] }),
      domain: [0, marks.length ? 0.92 : 1],
      exponentformat: values.every((value) => Math.abs(value) >= 1 && Math.abs(value) < 1e15) ? "B" : "e",
      ...(chart.isTime && { ticksuffix: "s", exponentformat: "SI", minexponent: 1 }),
    },
    yaxis2: { domain: [0.93, 1], range: [0, 1], visible: false, fixedrange: true },
    shapes: restarts.slice(0, 30).map(([run, at]) => ({
      type: "line", layer: "below", yref: "paper", x0: at, x1: at, y0: 0, y1: 1, opacity: 0.5,
      line: { color: isSeveral ? colour(run) : style("muted"), width: 1, dash: "3px,3px" },
    })),
  });
}

function curveCard(chart) {
  const remark = note();
  return plotCard(chart.key, lazily(make("div.plot"), (element) => drawCurves(element, chart, remark)), remark);
}

function showCurves() {
  const groups = new Map();
  for (const chart of matching(report.curves)) {
    if (!groups.has(chart.group)) groups.set(chart.group, []);
    groups.get(chart.group).push(chart);
  }
  const group = ([name, charts]) =>
    make(
      "details.group",
      { open: true, style: `--charts: ${charts.length}` },
      make("summary", name || "no prefix", " ", make("span.note", whole(charts.length))),
      limited(make("div.cards"), charts, 9, curveCard),
    );
  refill(
    byId("curves"),
    heading("Curves", note("▼ alert · ▶ restart · ✖ not finite · Drag to zoom, and double-click to zoom out")),
    groups.size ? limited(make("div.groups"), [...groups], 18, group) : note("No key matches the search."),
  );
}
