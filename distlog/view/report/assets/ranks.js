// Rank-by-step heat maps, for one run at a time.

// Where a rank was in an attempt: its host, that host's short name, and its coordinates.
function placeOf(run, attempt, rank) {
  const number = run.places[attempt];
  if (number === undefined) return {};
  const { hosts, shortHosts, hostOfRank, coordinates } = block(number);
  return { host: hosts[hostOfRank[rank]], shortHost: shortHosts[hostOfRank[rank]], coordinates: coordinates[rank] };
}

// At most a dozen labels. With many ranks they fall where a host begins, as far as possible.
function rankTicks(run, { rows, attempts }, named) {
  const hostOf = (rank) => {
    const hosts = new Set([...new Set(attempts)].map((attempt) => placeOf(run, attempt, rank).shortHost));
    return hosts.size === 1 ? [...hosts][0] : undefined; // a rank that moved has no one host
  };
  const label = (rank) => (hostOf(rank) ? `${plain(hostOf(rank))} · ${rank}` : `rank ${rank}`);
  const places = rows.map((_, row) => row);
  const starts = places.filter((row) => !row || hostOf(rows[row]) !== hostOf(rows[row - 1]));
  const some = places.length > 12 && starts.length > 2 ? starts : places;
  const ticks = new Map();
  const add = (row, text) => [...ticks.keys()].every((other) => Math.abs(row - other) > places.length / 17) && ticks.set(row, text);
  for (const rank of named) add(rowOf(rows, rank), `<span style="color:${style("text")}"><b>${label(rank)}</b></span>`);
  for (const row of some.filter((_, i) => i % Math.ceil(some.length / 12) === 0)) add(row, label(rows[row]));
  return { tickvals: [...ticks.keys()], ticktext: [...ticks.values()] };
}

const rowOf = (rows, rank) => rows.findLastIndex((first) => first <= rank);

// Stragglers get a frame, and the start of a NaN a cross.
function findingsOn(map, { rows, edges }, toX) {
  const drawn = map.findings.filter((finding) => !finding.isHidden);
  const within = (step) => toX(Math.min(Math.max(step, edges[0]), edges.at(-1)));
  const frames = drawn.filter((finding) => !finding.isNan).flatMap(({ ranks, steps }) => {
    const own = new Set(ranks.map((rank) => rowOf(rows, rank)));
    return [...own].filter((row) => !own.has(row - 1)).map((top) => {
      let bottom = top;
      while (own.has(bottom + 1)) bottom++;
      return { type: "rect", x0: within(steps[0] - 1), x1: within(steps[1]), y0: top - 0.5, y1: bottom + 0.5, line: { color: style("text"), width: 1 } };
    });
  });
  const crosses = drawn.filter((finding) => finding.isNan).map(({ ranks, steps, line }) => {
    const y = [...new Set(ranks.map((rank) => rowOf(rows, rank)))];
    const marker = { symbol: "x", size: 11, color: style("text"), line: { color: style("card"), width: 1 } };
    return { name: "first not finite", x: y.map(() => within(steps[0])), y, mode: "markers", marker, cliponaxis: false, tip: () => [line] };
  });
  return { frames, crosses, named: drawn.flatMap((finding) => finding.ranks) };
}

function describeHeatMap(run, map, isRelative) {
  const cells = block(map.block);
  const { edges, attempts, rows, values, ranks, medians } = cells;
  const grid = (cell) => rows.map((_, row) => attempts.map((_, column) => cell(row * attempts.length + column)));
  const median = (i) => medians[i % medians.length]; // one for each column, or with stages for each cell
  const x = xAxis();
  const toX = x.of(run) ?? ((step) => step);
  const tip = ({ pointIndex: [row, column] }) => {
    const i = row * attempts.length + column;
    const { host, coordinates } = placeOf(run, attempts[column], ranks[i]);
    return [
      amount(values[i], map.isTime),
      `rank ${ranks[i]}${host ? ` on ${host}` : ""}${coordinates ? ` (${coordinates})` : ""}`,
      `median rank${map.hasStages ? " of its stage" : ""}: ${amount(median(i), map.isTime)}`,
      `${edges[column] + 1 < edges[column + 1] ? `from step ${whole(edges[column] + 1)} to ` : ""}${x.where(run, edges[column + 1])}`,
    ];
  };
  const common = { type: "heatmap", x: edges.map(toX), ygap: rows.length <= 17 ? 1 : 0, hoverongaps: false, tip };
  const colours = style("heat").split(" ").slice(isRelative ? 0 : 1);
  const [zmin, zmax] = isRelative ? [-map.scale, map.scale] : extent(values);
  const finite = {
    ...common,
    z: grid((i) => (Number.isFinite(values[i]) ? (isRelative ? values[i] - median(i) || 0 : values[i]) : null)),
    zmin,
    zmax,
    colorscale: colours.map((color, i) => [i / (colours.length - 1), color]),
    reversescale: map.sign < 0,
    colorbar: { thickness: 8, outlinewidth: 0, xpad: 4, ypad: 0, ...tickFormat([zmin, zmax], map.isTime) },
  };
  const odd = values.includes(Infinity) &&
    { ...common, z: grid((i) => (values[i] === Infinity ? 1 : null)), colorscale: [[0, style("odd")], [1, style("odd")]], showscale: false };
  const { frames, crosses, named } = findingsOn(map, cells, toX);
  const restarts = attempts.flatMap((attempt, column) => (column && attempt !== attempts[column - 1] ? restartLine(toX(edges[column]), style("text")) : []));
  const layout = {
    xaxis: { ...x.layout, ...(!x.of(run) && { title: { text: "step", standoff: 4 } }), range: [toX(edges[0]), toX(edges.at(-1))], showgrid: false, ticks: "" },
    yaxis: { range: [rows.length - 0.5, -0.5], showgrid: false, ticks: "", ...rankTicks(run, cells, named) },
    shapes: [...frames, ...restarts],
    hoverdistance: 8,
  };
  const remarks = [odd && [h("span.key", swatch("odd"), "not finite")], restarts.length > 0 && "A dashed line is a restart."];
  return { traces: [finite, odd, ...crosses].filter(Boolean), layout, remarks };
}

function ranksSection() {
  const runs = shownRuns().filter((run) => run.heatMaps.length);
  const hasFindings = (run) => run.heatMaps[0].findings.length;
  const run = runs.find((one) => one.directory === state.rankRun) ?? runs.find(hasFindings) ?? runs[0];
  if (!run) return [heading("Ranks"), note("No run that is shown has values by rank.")];
  const colouring = state.colouring ?? "difference";
  const maps = matching(run.heatMaps);
  const pooled = Math.max(...maps.map((map) => map.pooled));
  const card = (map) => {
    const name = `ranks ${run.directory} ${map.key}`;
    const drawing = plot(name, () => describeHeatMap(run, map, colouring === "difference"), colouring);
    return plotCard(name, map.key, [drawing], { below: map.findings.slice(0, 4).map(({ line }) => h("p.warning", line)) });
  };
  return [
    heading(
      "Ranks",
      isSeveral() && menu("rankRun", "Run", runs.map((one) => [one.directory, one.name]), run.directory),
      menu("colouring", "Colour", [["difference", "difference from the median rank"], ["value", "value"]], colouring),
      note("A rank that is slow in one timer makes the others wait in a later one."),
      pooled > 1 && note(`Each row shows the worst of up to ${pooled} neighbouring ranks.`),
    ),
    maps.length ? limited("ranks", "div.cards.wide", maps, 12, card) : noMatch(),
  ];
}
