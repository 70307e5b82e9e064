// Rank-by-step heat maps, for one run at a time.

const rankChoice = {
  run: runs.find((run) => run.heatMaps.some((map) => map.standsOut)) ?? runs.find((run) => run.heatMaps.length) ?? runs[0],
  isRelative: true,
};

// At most a dozen labels. With many ranks they fall where a host begins, as far as possible.
function rankTicks(rows, hosts, standsOut) {
  const places = rows.slice(0, -1).map((_, row) => row);
  const starts = places.filter((row) => !row || hosts[rows[row]] !== hosts[rows[row - 1]]);
  const some = places.length > 12 && starts.length > 2 ? starts : places;
  const special = places.findLast((row) => rows[row] <= standsOut);
  const isClear = (row) => special === undefined || Math.abs(row - special) > places.length / 16;
  const tickvals = some.filter((row, i) => i % Math.ceil(some.length / 12) === 0 && isClear(row));
  const label = (rank) => (hosts[rank] ? `${plain(cut(hosts[rank].replace(/\.[a-z].*/i, ""), 20))} · ${rank}` : `rank ${rank}`);
  const ticktext = tickvals.map((row) => label(rows[row]));
  if (special === undefined) return { tickvals, ticktext };
  return { tickvals: [...tickvals, special], ticktext: [...ticktext, `<span style="color:${style("text")}"><b>${label(standsOut)}</b></span>`] };
}

function drawHeatMap(element, run, map, hosts) {
  const { edges, rows, values, ranks, medians } = block(map.block);
  const grid = (cell) => rows.slice(1).map((_, row) => medians.map((_, column) => cell(row * medians.length + column, column)));
  const finite = values.filter(Number.isFinite).sort((a, b) => a - b);
  const [zmin, zmax] = rankChoice.isRelative ? [-map.scale, map.scale] : [finite[0], finite.at(-1)];
  const shade = (i, column) => {
    if (!Number.isFinite(values[i])) return Number.isNaN(values[i]) ? null : map.sign > 0 ? zmax : zmin;
    return values[i] - (rankChoice.isRelative ? medians[column] : 0);
  };
  const describe = (i, column) =>
    `<b>${amount(values[i], map.isTime)}</b> on rank ${ranks[i]}${hosts[ranks[i]] ? ` (${plain(hosts[ranks[i]])})` : ""}` +
    `<br>median rank: ${amount(medians[column], map.isTime)}<br>steps ${edges[column] + 1} to ${edges[column + 1]}`;
  const colours = style("heat").split(" ").slice(rankChoice.isRelative ? 0 : 1);
  const x = xAxis();
  const toX = x.of(run);
  const trace = {
    type: "heatmap",
    x: toX ? edges.map(toX) : edges,
    z: grid(shade),
    text: grid(describe),
    zmin,
    zmax,
    ygap: rows.length <= 17 ? 1 : 0,
    colorscale: colours.map((color, i) => [i / (colours.length - 1), color]),
    reversescale: map.sign < 0,
    colorbar: { thickness: 8, outlinewidth: 0, xpad: 4, ypad: 0, ...(map.isTime && { ticksuffix: "s", exponentformat: "SI", minexponent: 1 }) },
    hoverongaps: false,
    hovertemplate: "%{text}<extra></extra>",
  };
  return plot(element, [trace], {
    xaxis: { ...(toX ? x.layout : { title: { text: "step", standoff: 4 } }), showgrid: false, ticks: "" },
    yaxis: { autorange: "reversed", showgrid: false, ticks: "", ...rankTicks(rows, hosts, map.standsOut?.[0]) },
  });
}

function heatMapCard(run, map, hosts) {
  let finding = note(`No rank stays ${map.isTime ? "slower" : map.sign > 0 ? "higher" : "lower"} than the rest.`);
  if (map.standsOut) {
    const [rank, excess] = map.standsOut;
    const side = map.sign > 0 ? "above" : "below";
    const how = ` is ${amount(excess, map.isTime)} ${side} the median rank, for most of its worst part of the run.`;
    const who = make("b", `Rank ${rank}${hosts[rank] ? ` on ${hosts[rank]}` : ""}`);
    finding = make("p.warning", who, excess === null ? " was the first not to be finite." : how);
  }
  return plotCard(map.key, finding, lazily(make("div.plot"), (element) => drawHeatMap(element, run, map, hosts)));
}

function choice(label, texts, chosen, onchange) {
  const select = make("select", { ariaLabel: label }, texts.map((text) => make("option", text)));
  select.selectedIndex = chosen;
  select.onchange = () => (onchange(select.selectedIndex), showRanks());
  return select;
}

function showRanks() {
  const { run, isRelative } = rankChoice;
  const [maps, hosts] = [matching(run.heatMaps), block(run.hosts)];
  const pooled = Math.max(...maps.map((map) => map.pooled));
  const colourings = ["difference from the median rank", "value"];
  const absent = run.heatMaps.length ? "No key matches the search." : "This run has one rank, or no values by rank.";
  refill(
    byId("ranks"),
    heading(
      "Ranks",
      isSeveral && choice("Run", runs.map((one) => one.name), run.place, (place) => (rankChoice.run = runs[place])),
      maps.length > 0 && choice("Colour", colourings, isRelative ? 0 : 1, (place) => (rankChoice.isRelative = !place)),
      maps.length > 0 && note("A rank that is slow in one timer makes the others wait in a later one."),
      pooled > 1 && note(`Each row shows the worst of up to ${pooled} neighbouring ranks.`),
    ),
    maps.length ? limited(make("div.cards.wide"), maps, 12, (map) => heatMapCard(run, map, hosts)) : note(absent),
  );
}
