// Each distribution's quantiles over steps, beside its histogram at one step.

function describeBands(runs, each, step, zoom) {
  const x = xAxis();
  const drawn = runs.filter(x.of);
  const traces = drawn.flatMap((run) => {
    const { steps, lowest, highest, inner, hasQuantiles } = each[run.place];
    const color = style(paletteName(run.group.place));
    const at = steps.map(x.of(run));
    const rows = [["highest", highest], ...[...inner].reverse(), ["lowest", lowest]];
    const tip = ({ pointIndex: i }) => [x.where(run, steps[i]), isSeveral() && run.name, ...rows.map(([name, values]) => `${name}: ${amount(values[i])}`)];
    const line = ([name, values]) => {
      const isMain = hasQuantiles && (name === "p50" || inner.length === 1);
      const look = { line: { color, width: isMain ? 1.8 : 0.7 }, marker: { color, size: isMain ? 5 : 3 } };
      return { name, x: at, y: values.map(orGap), mode: steps.length > 1 ? "lines" : "markers", ...look, tip };
    };
    // Many runs' bands would hide one another.
    const median = inner.filter(([name]) => name === "p50");
    if (drawn.length > 3 && median.length) return median.map(line);
    const alpha = 0.14 / Math.sqrt(drawn.length);
    const middle = inner.length > 1 ? band(at, inner[0][1], inner.at(-1)[1], color, 1.5 * alpha) : [];
    return [band(at, lowest, highest, color, alpha), middle, inner.map(line)].flat();
  });
  // One outlier would flatten the lines.
  const inView = (trace) => trace.y.filter((_, i) => !zoom.x || (zoom.x[0] <= trace.x[i] && trace.x[i] <= zoom.x[1]));
  const [all, lines] = [traces, traces.filter((trace) => trace.tip)].map((some) => extent(some.flatMap(inView)));
  const room = drawn.every((run) => each[run.place].inner.length > 1) && lines[1] - lines[0];
  const scale = [all[0] < lines[0] - 3 * room ? lines[0] - room : all[0], all[1] > lines[1] + 3 * room ? lines[1] + room : all[1]];
  const shown = room ? scale : all;
  const marks = drawn.flatMap((run) => markTraces(run, each[run.place].odd.map(([at, text]) => ["not finite", at, text]), x));
  const cursor = drawn.length && step !== undefined ? x.of(drawn[0])(step) : undefined;
  const layout = {
    xaxis: x.layout,
    yaxis: { range: rangeOf(shown), domain: [0, marks.length ? 0.92 : 1], ...tickFormat(shown) },
    yaxis2: { ...MARK_AXIS },
    shapes: cursor === undefined ? [] : [{ type: "line", yref: "paper", x0: cursor, x1: cursor, y0: 0, y1: 1, line: { color: style("muted"), width: 1 } }],
  };
  const names = [...new Set(traces.filter((trace) => trace.tip).map((trace) => trace.name))];
  const remarks = [
    drawn.some((run) => each[run.place].hasQuantiles) ? `Lines: ${names.join(", ")}.` : "At least 90% of the values lie between the lines.",
    traces.some((trace) => trace.fill) && "The pale band holds every value.",
    `${shown}` !== `${all}` && `They run from ${amount(all[0])} to ${amount(all[1])}, off the scale.`,
    marks.length > 0 && "✖ has values that are not finite.",
  ];
  return { traces: [...traces, ...marks], layout, remarks };
}

// Bins may be uneven, so a bar's height is its share of the values for each unit of its width.
function describeShapes(runs, each, step) {
  const chosen = runs.map((run) => [run, each[run.place].shapes.findLast((shape) => shape.step <= step)]).filter(([, shape]) => shape);
  const drawn = chosen.filter(([, shape]) => shape.count);
  const bulk = extent(drawn.flatMap(([, shape]) => shape.bulk.map((place) => shape.edges[place])));
  const range = rangeOf(bulk);
  const traces = drawn.map(([run, { step: own, count: size, edges, counts }]) => {
    const color = style(paletteName(run.group.place));
    const widths = counts.map((_, i) => edges[i + 1] - edges[i] || (range[1] - range[0]) / 50); // a constant's bin has none
    const usual = widths.filter((_, i) => counts[i]).sort((a, b) => a - b).at(counts.filter(Boolean).length / 2);
    const bars = counts.map((number, i) => {
      // A bin between empty ones holds one of a few distinct values, and its width is an accident.
      const width = !counts[i - 1] && !counts[i + 1] && widths[i] < 2 * usual ? usual : widths[i];
      return { middle: edges[i] / 2 + edges[i + 1] / 2, width, height: number / size / width };
    });
    const tip = ({ pointIndex: i }) => [
      `${whole(counts[i])} of ${count(size, "value")} (${Number(((100 * counts[i]) / size).toPrecision(3))}%)`,
      edges[i] === edges[i + 1] ? `at ${amount(edges[i])}` : `from ${amount(edges[i])} to ${amount(edges[i + 1])}`,
      `step ${whole(own)}`,
      isSeveral() && run.name,
    ];
    const marker = { color: translucent(color, drawn.length > 1 ? 0.7 / drawn.length : 0.7), line: { color, width: drawn.length > 1 ? 0.6 : 0 } };
    return { type: "bar", name: run.name, x: bars.map((bar) => bar.middle), y: bars.map((bar) => bar.height), width: bars.map((bar) => bar.width), marker, tip };
  });
  const all = extent(drawn.flatMap(([, shape]) => shape.edges));
  const odd = chosen.reduce((sum, [, shape]) => sum + shape.nonFinite, 0);
  const behind = chosen.filter(([, shape]) => shape.step < step).map(([run, shape]) => `${run.name} is at step ${whole(shape.step)}.`);
  const remarks = [
    `${all}` !== `${bulk}` && `With outliers, the values run from ${amount(all[0])} to ${amount(all[1])}.`,
    odd > 0 && `Not drawn: ${count(odd, "non-finite value")}.`,
    behind.length > 2 ? `${behind.length} runs are at earlier steps.` : behind.join(" "),
  ];
  const yaxis = { title: { text: "density", standoff: 4 }, rangemode: "tozero", exponentformat: "e" };
  return { traces, layout: { barmode: "overlay", xaxis: { range, ...tickFormat(bulk) }, yaxis }, remarks };
}

function distributionCard(chart) {
  const name = `distribution ${chart.key}`;
  return lazy("div.distribution", name, () => {
    const each = block(chart.block);
    const runs = shownRuns().filter((run) => each[run.place]);
    const [step, slider] = stepSlider(name, runs.flatMap((run) => each[run.place].shapes.map((shape) => shape.step)));
    const bands = plot(`bands ${chart.key}`, (zoom) => describeBands(runs, each, step, zoom), step);
    const shapes = plot(`shapes ${chart.key}`, () => describeShapes(runs, each, step), step);
    return plotCard(name, chart.key, [bands, shapes], { control: slider });
  });
}

function distributionsSection() {
  const charts = matching(report.distributions).filter((chart) => shownRuns().some((run) => chart.runs.includes(run.place)));
  return [heading("Distributions"), charts.length ? limited("distributions", "div", charts, 4, distributionCard) : noMatch()];
}
