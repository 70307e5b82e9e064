// Each histogram's quantiles over steps, beside its shape at one step.

const translucent = (color, alpha) => color + Math.round(alpha * 255).toString(16).padStart(2, "0");

function drawBands(element, chart, each) {
  const x = xAxis();
  const drawn = shownRuns().filter((run) => each[run.place] && x.of(run));
  const traces = drawn.flatMap((run) => {
    const { steps, bands, lowest, highest } = each[run.place];
    const base = { x: steps.map(x.of(run)), mode: steps.length > 1 ? "lines" : "markers", hoverinfo: "skip", marker: { color: colour(run) } };
    const band = (low, high, alpha) => [
      { ...base, y: low, line: { width: 0 } },
      { ...base, y: high, line: { width: 0 }, fill: "tonexty", fillcolor: translucent(colour(run), alpha / Math.sqrt(drawn.length)) },
    ];
    const rows = [["highest", highest], ["95%", bands[4]], ["median", bands[2]], ["5%", bands[0]], ["lowest", lowest]];
    const describe = (step, i) =>
      [`${plain(run.name)}, step ${step}`, ...rows.map(([name, values]) => `${name}: ${amount(values[i])}`)].join("<br>");
    const median = { y: bands[2], line: { color: colour(run), width: 1.5 }, text: steps.map(describe), hoverinfo: "text" };
    return [...band(lowest, highest, 0.1), ...band(bands[0], bands[4], 0.18), ...band(bands[1], bands[3], 0.28), { ...base, ...median }];
  });
  const at = drawn.length ? x.of(drawn[0])(chart.step) : 0;
  const cursor = { type: "line", yref: "paper", x0: at, x1: at, y0: 0, y1: 1, line: { color: style("muted"), width: 1 } };
  return plot(element, traces, { xaxis: x.layout, hovermode: "closest", hoverdistance: 80, shapes: [cursor] });
}

function drawShapes(element, chart, each, remark) {
  const chosen = shownRuns()
    .map((run) => [run, each[run.place]?.shapes.findLast((shape) => shape.step <= chart.step)])
    .filter(([, shape]) => shape);
  const traces = chosen.map(([run, { step, count: size, span: [low, high], shares }]) => {
    const width = (high - low) / shares.length;
    const describe = (share) => `${(100 * share).toFixed(2)}% of ${whole(size)}<br>${plain(run.name)}, step ${step}`;
    return {
      x: [low, ...shares.map((_, i) => low + i * width), high, high],
      y: [0, ...shares.map((share) => share / (width || 1)), shares.at(-1) / (width || 1), 0],
      text: [shares[0], ...shares, shares.at(-1), shares.at(-1)].map(describe),
      mode: "lines",
      line: { shape: "hv", color: colour(run), width: 1.2 },
      fill: "tozeroy",
      fillcolor: translucent(colour(run), 0.25 / chosen.length),
      hovertemplate: "from %{x:.4~g}: %{text}<extra></extra>",
    };
  });
  const odd = chosen.reduce((sum, [, shape]) => sum + shape.nonFinite, 0);
  const behind = chosen.filter(([, shape]) => shape.step < chart.step).map(([run, shape]) => `${run.name} is at step ${whole(shape.step)}. `);
  fill(remark, behind, odd > 0 && `Not drawn at this step: ${count(odd, "non-finite value")}.`);
  return plot(element, traces, { xaxis: { exponentformat: "e" }, yaxis: { title: { text: "density", standoff: 4 }, rangemode: "tozero" } });
}

function distributionCard(chart) {
  const card = make("div.card", { style: "min-height: 320px" }, make("h3", chart.key));
  return lazily(card, () => {
    const [each, remark] = [block(chart.block), make("p.note.number")];
    const plots = [drawBands, drawShapes].map((draw) => lazily(make("div.plot"), (element) => draw(element, chart, each, remark)));
    const steps = shownRuns().flatMap((run) => each[run.place]?.shapes.map((shape) => shape.step) ?? []);
    const slider = stepSlider(steps, chart, () => redraw(plots));
    fill(card, make("div.bar", make("h3", chart.key), slider), make("div.pair", plots), remark);
  });
}

function showDistributions() {
  const charts = matching(report.distributions);
  refill(
    byId("distributions"),
    heading("Distributions", note("The line is the median. The bands hold 50%, 90% and all of the values, as far as the bins tell.")),
    charts.length ? limited(make("div"), charts, 4, distributionCard) : note("No key matches the search."),
  );
}
