// Images, video, audio, text and tables, with the runs side by side.

// A small picture is enlarged by a whole factor, with sharp pixels, to fill the room that it has.
function enlarge({ target }) {
  const [width, height] = target.videoWidth ? [target.videoWidth, target.videoHeight] : [target.naturalWidth, target.naturalHeight];
  const room = target.closest("dialog") ? [0.95 * innerWidth, 0.95 * innerHeight] : [target.parentNode?.clientWidth, 340];
  const factor = Math.floor(Math.min(room[0] / width, room[1] / height));
  target.style = factor > 1 ? `width: ${width * factor}px; image-rendering: pixelated` : "";
}

function showLarge(src, alt) {
  const dialog = document.getElementById("large");
  patch(dialog, [h("img", { src, alt, onload: enlarge })]);
  dialog.showModal();
}

// What is playing goes on playing, with its sound, when the slider brings another step.
function player(name, { source: src, captions }, alt) {
  const mark = (isBroken) => ({ target }) => target.parentNode?.classList.toggle("broken", isBroken);
  const common = { src, onerror: mark(true), onloadstart: mark(false) };
  const sounding = {
    controls: true,
    onplay: ({ target }) => (target.autoplay = true),
    onpause: ({ target }) => (target.autoplay = false),
  };
  let element = h("audio", { ...common, ...sounding });
  if (src.startsWith("data:image/")) {
    const onload = (event) => [mark(false), enlarge].forEach((action) => action(event));
    element = h("img", { ...common, alt, onload, onclick: () => showLarge(src, alt) });
  } else if (src.startsWith("data:video/")) {
    const muted = !state[`sound ${name}`];
    const onvolumechange = ({ target }) => target.muted !== muted && choose({ [`sound ${name}`]: !target.muted });
    element = h("video", { muted, loop: true, autoplay: true, onloadedmetadata: enlarge, onvolumechange, ...common, ...sounding });
  }
  return h("figure", element, h("figcaption.note", captions.join(" · ")));
}

function sampleTable(name, { columns, isNumber, rows }) {
  const included = columns[0]?.[1].map((_, row) => row) ?? [];
  const described = columns.map(([title, cells], place) => ({
    title,
    kind: isNumber[place] ? ".number" : ".prose",
    cell: (row) => cells[row],
    value: (row) => cells[row] || null,
  }));
  const isCut = included.length < rows;
  return [table(name, described, included), isCut && h("p.warning", `The first ${included.length} of ${whole(rows)} rows.`)];
}

const leftOut = (stream) => stream.logged - stream.steps.length - stream.unreadable;

function side(run, sample, chosenStep) {
  const stream = sample.runs[run.place];
  const [step, number] = stream.steps.findLast(([at]) => at <= chosenStep) ?? [];
  const show = (item, nth) => {
    if (item.source) return player(`${nth} ${run.directory} ${sample.key}`, item, sample.key);
    return item.columns ? sampleTable(`sample ${sample.key}`, item) : h("pre", item.text);
  };
  return h(
    "div",
    { key: run.directory },
    isSeveral() && h("div", runName(run), step !== undefined && h("span.note", ` step ${whole(step)}`)),
    step !== undefined ? block(number).map(show) : stream.steps.length > 0 && note("Nothing yet at this step."),
    leftOut(stream) > 0 && note(`${whole(leftOut(stream))} of ${count(stream.logged, "step")} left out, for size.`),
    stream.unreadable > 0 && h("p.warning", `${count(stream.unreadable, "step")} left out: a file is missing or unreadable.`),
  );
}

function samplesSection() {
  const having = (sample) => shownRuns().filter((run) => sample.runs[run.place].logged);
  const card = (sample) => {
    const name = `sample ${sample.key}`;
    const [step, slider] = stepSlider(name, having(sample).flatMap((run) => sample.runs[run.place].steps.map(([at]) => at)));
    const sides = lazy("div.sides", name, () => having(sample).map((run) => side(run, sample, step)));
    return h("div.card", { key: name }, h("div.bar", h("h3", sample.key), slider), sides);
  };
  const samples = matching(report.samples).filter((sample) => having(sample).length);
  const missing = report.samples.flatMap((sample) => sample.runs).reduce((sum, stream) => sum + leftOut(stream), 0);
  const { megabytes, steps } = report.limits;
  const budget = `A report holds up to ${megabytes} MB of media (--media-mb), and ${steps} steps of each key.`;
  return [
    heading("Media", missing > 0 && note(`${budget} The run directory has the other ${count(missing, "step")}.`)),
    samples.length ? limited("samples", isSeveral() ? "div" : "div.cards.wide", samples, isSeveral() ? 3 : 6, card) : noMatch(),
  ];
}
