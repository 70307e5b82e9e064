// One chart for each key, with the runs or their groups overlaid.

const DASHES = ["solid", "6px,3px", "2px,2px", "8px,3px,2px,3px"];
const MOST_TOGETHER = 20;
const MOST_CLOSE_UP = 5000;
const showsWorst = () => state.worst ?? !isSeveral();

// A moving average that forgets over `reach` steps, whatever their spacing. It runs forwards and
// backwards, so that the curve does not lag.
function smoothed(steps, values, reach) {
  const places = values.map((_, i) => i).filter((i) => Number.isFinite(values[i]));
  const [sums, weights] = [values.map(() => 0), values.map(() => 0)];
  const base = extent(values)[0]; // distances from it are exactly 0 for a constant
  for (const order of [places, [...places].reverse()]) {
    let [sum, weight, previous] = [0, 0, steps[order[0]]];
    for (const i of order) {
      const kept = Math.exp(-Math.abs(steps[i] - previous) / reach);
      [sum, weight, previous] = [sum * kept + (values[i] - base), weight * kept + 1, steps[i]];
      sums[i] += sum - (values[i] - base) / 2;
      weights[i] += weight - 1 / 2;
    }
  }
  return sums.map((sum, i) => base + sum / weights[i]);
}

// A headline key may come with all its points. They replace the thinned ones in a narrow zoom.
function pointsOf(chart, group, toX, zoom) {
  const points = block(chart.block)[group.place];
  const closeUp = chart.closeUps?.[group.place];
  if (!(closeUp && toX && zoom.x)) return points;
  const [steps, values] = closeUp.map(block);
  const first = Math.max(steps.findLastIndex((step) => toX(step) < zoom.x[0]), 0);
  const last = Math.min(steps.findLastIndex((step) => toX(step) <= zoom.x[1]) + 1, steps.length - 1);
  if (last - first > MOST_CLOSE_UP) return points;
  const [before, after] = [only(points, (i) => points.steps[i] < steps[first]), only(points, (i) => points.steps[i] > steps[last])];
  const joined = (name, all) => [...before[name], ...all.slice(first, last + 1), ...after[name]];
  return { ...points, steps: joined("steps", steps), values: joined("values", values), ranks: null, logged: null };
}

// A curve is one key of one group: its `chart`, `group`, `points`, `label`, `colour` and `dash`.
function curvesOf(charts, x, zoom) {
  const byKey = shownGroups().length === 1 && charts.length > 1; // then colour is free for the keys
  return charts.flatMap((chart, nth) =>
    shownGroups().filter((group) => block(chart.block)[group.place]).map((group) => ({
      chart,
      group,
      points: pointsOf(chart, group, x.of(group), zoom),
      label: !isSeveral() ? chart.key : charts.length > 1 ? `${group.name}, ${chart.key}` : group.name,
      colour: paletteName(group.place + (byKey ? nth : 0)),
      dash: byKey ? "solid" : DASHES[(nth + isDashed(group)) % DASHES.length],
    })),
  );
}

function lineTrace(curve, points, name, x, more) {
  const { steps, values, ranks, at, spreads, counts } = points;
  const tip = ({ pointIndex: i }) => [
    amount(values[i], curve.chart.isTime) + (spreads?.[i] >= 0 ? ` ± ${amount(spreads[i], curve.chart.isTime)}` : ""),
    x.where(curve.group, at?.[i] >= 0 ? at[i] : steps[i]) + (ranks?.[i] >= 0 ? `, rank ${ranks[i]}` : ""),
    name,
    counts && `the mean of ${counts[i]} of ${count(curve.group.runs.length, "run")}`,
    points.lacking?.find(([step]) => step === steps[i])?.[1],
  ];
  const color = style(curve.colour);
  const line = { color, width: 1.5, dash: curve.dash };
  const mode = steps.length <= 30 ? "lines+markers" : "lines";
  return { name, x: steps.map(x.of(curve.group)), y: values.map(orGap), mode, line, marker: { size: 5, color }, tip, ...more };
}

function only(points, isKept) {
  const lists = ["steps", "values", "ranks", "at", "spreads", "counts"].filter((name) => points[name]);
  return { ...points, ...Object.fromEntries(lists.map((name) => [name, points[name].filter((_, i) => isKept(i))])) };
}

function tracesOf(curve, x, reach, zoom) {
  const { points, label } = curve;
  const main = lineTrace(curve, points, label, x);
  const traces = [main];
  // Close up, dots show which points are real.
  if (zoom.x && main.x.filter((at) => zoom.x[0] <= at && at <= zoom.x[1]).length <= 60) main.mode = "lines+markers";
  let middle = points;
  if (reach) {
    const { steps, values, spreads } = points.means ?? points;
    middle = { steps, values: smoothed(steps, values, reach), spreads: spreads && smoothed(steps, spreads, reach) };
    Object.assign(main, { opacity: 0.25 / Math.sqrt(shownGroups().length), tip: null });
    traces.push(lineTrace(curve, middle, `${label}, smoothed`, x));
  } else if (points.worst && showsWorst()) {
    const faint = { opacity: 0.35, line: { ...main.line, width: 1 } };
    traces.push(lineTrace(curve, points.worst, `${label}, worst rank`, x, faint));
  }
  if (points.spreads) {
    const edge = (sign) => middle.values.map((value, i) => value + sign * (middle.spreads[i] || 0));
    traces.push({ ...band(middle.steps.map(x.of(curve.group)), edge(-1), edge(1), style(curve.colour), 0.2), name: `${label}, band` });
  }
  const isFinite = (i) => Number.isFinite(points.values[i]);
  const alone = only(points, (i) => isFinite(i) && !isFinite(i - 1) && !isFinite(i + 1)); // no line reaches them
  if (alone.steps.length && main.mode === "lines") traces.push(lineTrace(curve, alone, `${label}, alone`, x, { mode: "markers" }));
  if (points.lacking) {
    const steps = new Set(points.lacking.map(([step]) => step));
    const ring = { mode: "markers", marker: { size: 7, color: style("card"), line: { color: main.line.color, width: 1.5 } } };
    traces.push(lineTrace(curve, only(points, (i) => steps.has(points.steps[i])), `${label}, lacks ranks`, x, ring));
  }
  return traces.map((trace) => ({ ...trace, diverged: curve.group.hasDiverged && curve.group.name }));
}

// The extent of what is in view. Diverged runs are left out of it where they would flatten the rest.
function scaleOf(traces, isLog, zoom) {
  const isInView = (at) => !zoom.x || (zoom.x[0] <= at && at <= zoom.x[1]);
  const values = (trace) => trace.y.filter((value, i) => (!isLog || value > 0) && (isInView(trace.x[i]) || (trace.x[i] < zoom.x[0] && trace.x[i + 1] > zoom.x[1])));
  const [all, sound] = [traces, traces.filter((trace) => !trace.diverged)].map((some) => extent(some.flatMap(values)));
  const size = ([low, high]) => (isLog ? Math.log(high / low) : high - low);
  if (!(size(sound) > 0 && size(all) > 5 * size(sound))) return { scale: all, beyond: [] };
  const beyond = traces.filter((trace) => values(trace).some((value) => value !== null && (value < sound[0] || value > sound[1])));
  return { scale: sound, beyond: [...new Set(beyond.map((trace) => trace.diverged))] };
}

function describeCurves(charts, zoom) {
  const x = xAxis();
  const having = curvesOf(charts, x, zoom);
  const curves = having.filter((curve) => x.of(curve.group));
  const groups = [...new Set(curves.map((curve) => curve.group))];
  const [first, last] = extent(curves.flatMap(({ points }) => [points.steps[0], points.steps.at(-1)]));
  const reach = ((state.smoothing ?? 0) / 100) ** 2 * 0.05 * (last - first);
  const traces = curves.flatMap((curve) => tracesOf(curve, x, reach, zoom));
  const depth = (trace) => (trace.fill ? 0 : (trace.opacity ?? 1));
  traces.sort((a, b) => depth(a) - depth(b));

  const [lowest, highest] = extent(traces.filter((trace) => !trace.fill).flatMap((trace) => trace.y));
  const isLog = state.log && highest > 0;
  const { scale, beyond } = scaleOf(traces, isLog, zoom);
  const marks = groups.flatMap((group) => {
    const odd = curves.filter((curve) => curve.group === group).flatMap(({ chart, points }) =>
      points.odd.map(([step, text]) => ["not finite", step, `${chart.key} is ${text}`]));
    return markTraces(group, [...group.marks, ...odd], x);
  });
  const restarts = marks.filter((trace) => trace.name === "restart").flatMap((trace) => trace.x.map((at) => restartLine(at, trace.marker.color)));
  const thinned = curves.find(({ points }) => points.logged > points.steps.length)?.points;
  const sources = [...new Set(charts.flatMap((chart) => chart.sources))];
  const has = (kind) => traces.some((trace) => trace.name.endsWith(`, ${kind}`) && trace.y.some((value) => value !== null));
  const absent = new Set(having.map((curve) => curve.group)).size - groups.length;
  const remarks = [
    charts.length > 1 && keyLegend(charts, curves),
    !having.length && "No run that is shown has this key.",
    beyond.length > 0 && `Diverged, and off the scale: ${cut(beyond.join(", "), 80)}.`,
    has("lacks ranks") && "○ lacks ranks.",
    has("worst rank") && `Faint: the worst rank${!thinned && curves.some(({ points }) => points.worst?.logged) ? ", thinned" : ""}.`,
    curves.some(({ points }) => new Set(points.counts).size > 1) && "Where a run has no value, the mean is of the others.",
    sources.length > 0 && `Attached: ${sources.join(", ")}.`,
    thinned && `Thinned to ${whole(thinned.steps.length)} of ${whole(thinned.logged)} points.`,
    absent > 0 && `${count(absent, report.isGrouped ? "group" : "run")} without ${x.name} left out.`,
    state.log && lowest <= 0 && (isLog ? "Values up to 0 are off the log scale." : "No value is above 0, so the scale is linear."),
  ];
  const yaxis = { type: isLog ? "log" : "linear", range: rangeOf(scale, isLog), domain: [0, marks.length ? 0.92 : 1] };
  const layout = {
    xaxis: x.layout,
    yaxis: { ...yaxis, minorloglabels: "complete", ...tickFormat(scale, charts[0].isTime) },
    yaxis2: { ...MARK_AXIS },
    shapes: restarts.slice(0, 30),
  };
  return { traces: [...traces, ...marks], layout, remarks };
}

function keyLegend(charts, curves) {
  const lines = ["solid", "dashed", "dotted", "dashed"];
  return charts.map((chart, nth) => {
    const own = curves.find((curve) => curve.chart === chart);
    const sample = shownGroups().length === 1 ? swatch(own?.colour) : swatch("muted", lines[nth % lines.length]);
    return own && [h("span.key", sample, chart.key), " "];
  });
}

function curveCard(section, chart) {
  const name = `${section} ${chart.key}`;
  const kin = report.kin[chart.kin]?.filter((place) => report.curves[place] !== chart) ?? [];
  const others = kin.slice(0, MOST_TOGETHER - 1).map((place) => report.curves[place]);
  const isTogether = Boolean(state[`together ${name}`]);
  const charts = isTogether ? [chart, ...others] : [chart];
  const together = others.length > 0 && h(
    "button.toggle",
    {
      title: `Draw with ${others.map((other) => other.key).join(", ")}`,
      ariaPressed: isTogether,
      onclick: () => choose({ [`together ${name}`]: !isTogether }),
    },
    `+ ${others.length > 1 ? `${others.length} alike` : others[0].key}`,
  );
  const drawing = plot(name, (zoom) => describeCurves(charts, zoom), isTogether);
  return plotCard(name, chart.key, [drawing], { control: together });
}

function curvesSection() {
  const byPrefix = new Map();
  for (const chart of matching(report.curves)) {
    if (!byPrefix.has(chart.prefix)) byPrefix.set(chart.prefix, []);
    byPrefix.get(chart.prefix).push(chart);
  }
  const family = ([prefix, charts]) => {
    const cards = limited(`curves ${prefix}`, "div.cards", charts, 9, (chart) => curveCard("curves", chart));
    const title = [prefix || "no prefix", " ", h("span.note", whole(charts.length))];
    return h("div.family", { key: prefix, style: `--charts: ${charts.length}` }, fold(`curves ${prefix}`, title, cards, true));
  };
  const bands = report.isGrouped && " · A band is one standard deviation each way";
  return [
    heading("Curves", note("▼ alert · ■ failure · ▶ restart · ✖ not finite · Drag to zoom, and double-click to zoom out", bands)),
    byPrefix.size ? limited("prefixes", "div.families", [...byPrefix], 18, family) : noMatch(),
  ];
}
