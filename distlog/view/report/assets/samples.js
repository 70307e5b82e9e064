// Images, video, audio, text and tables, with the runs side by side.

// A small picture is enlarged by a whole factor, with sharp pixels, to about `wanted` pixels.
function enlarge(element, width, height, wanted) {
  const factor = Math.floor(Math.min(wanted[0] / width, wanted[1] / height));
  if (factor > 1) Object.assign(element.style, { width: `${width * factor}px`, imageRendering: "pixelated" });
}

function picture(src, alt, wanted) {
  const image = make("img", { src, alt });
  image.onload = () => enlarge(image, image.naturalWidth, image.naturalHeight, wanted());
  return image;
}

function player({ source, captions }, key) {
  const room = (element) => [element.parentNode?.clientWidth ?? 0, 340];
  let element;
  if (source.startsWith("data:image/")) {
    element = picture(source, key, () => room(element));
    element.onclick = () => fill(byId("enlarged"), picture(source, key, () => [0.95 * innerWidth, 0.95 * innerHeight])).showModal();
  } else if (source.startsWith("data:video/")) {
    element = make("video", { src: source, controls: true, loop: true, autoplay: true, muted: true });
    element.onloadedmetadata = () => enlarge(element, element.videoWidth, element.videoHeight, room(element));
  } else element = make("audio", { src: source, controls: true });
  const caption = make("figcaption.note", captions.join(" · "));
  element.onerror = () => caption.append(make("p.warning", "This browser cannot show the file."));
  return make("figure", element, caption);
}

function sampleTable({ columns, isNumber, rows }) {
  const included = columns[0]?.[1].map((_, row) => row) ?? [];
  const described = columns.map(([title, cells], place) => ({
    title,
    kind: isNumber[place] ? ".number" : ".prose",
    cell: (row) => cells[row],
    value: (row) => cells[row] || null,
  }));
  const isCut = included.length < rows;
  return [table(described, included), isCut && make("p.warning", `The first ${included.length} of ${whole(rows)} rows.`)];
}

const leftOut = (stream) => stream.logged - stream.steps.length - stream.unreadable;

function side(run, sample) {
  const stream = sample.runs[run.place];
  const [step, number] = stream.steps.findLast(([at]) => at <= sample.step) ?? [];
  const show = (item) => (item.source ? player(item, sample.key) : item.columns ? sampleTable(item) : make("pre", item.text));
  return make(
    "div",
    isSeveral && make("div", runName(run), step !== undefined && make("span.note", ` step ${whole(step)}`)),
    step !== undefined ? block(number).map(show) : stream.steps.length > 0 && note("Nothing yet at this step."),
    leftOut(stream) > 0 && make("p.warning", `${whole(leftOut(stream))} of ${count(stream.logged, "step")} left out, for size.`),
    stream.unreadable > 0 && make("p.warning", `${count(stream.unreadable, "step")} left out: a file is missing or unreadable.`),
  );
}

function sampleCard(sample) {
  const having = shownRuns().filter((run) => sample.runs[run.place].logged);
  if (!having.length) return "";
  const sides = lazily(make("div.sides"), () => fill(sides, having.map((run) => side(run, sample))));
  const steps = having.flatMap((run) => sample.runs[run.place].steps.map(([step]) => step));
  const slider = stepSlider(steps, sample, () => {
    sides.style.minHeight = `${sides.offsetHeight}px`; // or the page would jump while pictures load
    sides.draw();
  });
  return make("div.card", make("div.bar", make("h3", sample.key), slider), sides);
}

function showSamples() {
  const samples = matching(report.samples);
  const missing = report.samples.flatMap((sample) => sample.runs).reduce((sum, stream) => sum + leftOut(stream), 0);
  const { megabytes, steps } = report.limits;
  const budget = `A report holds up to ${megabytes} MB of media (--media-mb), and ${steps} steps of each key.`;
  refill(
    byId("samples"),
    heading("Media", note(budget), missing > 0 && make("span.warning", `${count(missing, "step")} left out; the run directory has them.`)),
    samples.length ? limited(make(isSeveral ? "div" : "div.cards.wide"), samples, 12, sampleCard) : note("No key matches the search."),
  );
}
