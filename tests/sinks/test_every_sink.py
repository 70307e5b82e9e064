"""One run, read back from the directory, TensorBoard and W&B, and again after `distlog export`."""

import html
import re

import numpy as np
import pytest
import torch

import distlog
from distlog.view.main import main
from tests.support.logs import alerts, quiet, train, written
from tests.support.pictures import gif, mp4, pixels, sound
from tests.support.ranks import on_ranks, until
from tests.support.readers import tensorboard_events, wandb_runs
from tests.support.written_runs import alert, attempt, row, write_run

ODD_KEYS = ["../x", "a:b", "k" * 300, "样本/图", "/absolute", "a/../../b", "A:B"]
TEXT = "__bold__ <video> [red]x[/red] \x1b[31m ``` 猫\nsecond line"
GREYS = {
    "numpy": np.full((8, 8, 3), 0.5),
    "fp32": torch.full((3, 8, 8), 0.5),
    "bf16": torch.full((3, 8, 8), 0.5, dtype=torch.bfloat16),
    "uint8": torch.full((3, 8, 8), 128, dtype=torch.uint8),
}
STEREO = np.stack([np.full(16000, 1000, np.int16), np.full(16000, -2000, np.int16)])


class Directory:
    def __init__(self, root):
        self.run = distlog.read(root)
        self.events = {event.key: event for event in self.run.events}
        self.series = self.run.series

    def files(self, key):
        return {step: paths[0] for step, paths in self.run.media(key).items()}

    audio = files

    def text(self, key):
        return self.events[key].text

    def counts(self, key):
        return list(self.events[key].counts)


class TensorBoard:
    def __init__(self, root):
        self.events = tensorboard_events(root / "tensorboard")

    def series(self, key):
        return {event.step: event.value for event in self.events.Scalars(key)}

    def files(self, key):
        return {event.step: event.encoded_image_string for event in self.events.Images(key)}

    def audio(self, key):
        return {event.step: event.encoded_audio_string for event in self.events.Audio(key)}

    def text(self, key):
        from tensorboard.plugin_util import markdown_to_safe_html

        page = markdown_to_safe_html(self.events.Tensors(key)[0].tensor_proto.string_val[0])
        return html.unescape(re.fullmatch("<pre><code>([^<]*)\n</code></pre>", page)[1])

    def counts(self, key):
        return list(self.events.Histograms(key)[0].histogram_value.bucket)


class Wandb:
    def __init__(self, root):
        [self.run] = wandb_runs(root)
        self.series, self.files, self.audio = self.run.series, self.run.media, self.run.media

    def text(self, key):
        [path] = self.files(key).values()
        return html.unescape(re.fullmatch("<pre[^>]*>([^<]*)</pre>", path.read_text())[1])

    def counts(self, key):
        return self.series(key)[100]["values"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sinks") / "run"
    with quiet(root, every=50, sinks=["tensorboard", "wandb"], timeout=120) as log:
        train(log, 100)
        for key, grey in GREYS.items():
            log.images(key, grey, step=90)
        for key in ODD_KEYS:
            log.images(key, torch.full((3, 8, 8), 1.2))
        log.images("alpha", np.full((8, 8, 4), 128, np.uint8))
        clip = torch.linspace(0, 1, 30).view(30, 1, 1, 1).expand(30, 1, 33, 47)
        log.video("gif", clip, fps=30, format="gif")
        log.video("mp4", clip[:8])
        log.audio("wav", STEREO, sample_rate=16000)
        log.audio("flac", STEREO.T, sample_rate=16000, format="flac")
        log.histogram("histogram", [0, 1, 1], bins=2)
        log.histogram("constant", [4, 4])
        log.text("text", TEXT)
    assert alerts(root) == []
    return root


@pytest.fixture(
    scope="module",
    params=["Directory", "TensorBoard", "Wandb", "export TensorBoard", "export Wandb"],
)
def sink(root, request):
    name = request.param.removeprefix("export ")
    if name == request.param:
        return globals()[name](root)
    assert main(["export", str(root), "--to", name.lower()]) == 0
    return globals()[name](root / ("export/wandb" if name == "Wandb" else "export"))


def test_rows(sink):
    assert sink.series("loss") == {50: 25.5, 100: 75.5}


def test_grey_is_128_and_keeps_its_earlier_step(sink):
    for key in GREYS:
        [(step, file)] = sink.files(key).items()
        assert (step, np.unique(pixels(file)).tolist()) == (90, [128])
    assert pixels(sink.files("alpha")[100])[0, 0].tolist() == [128] * 4


def test_odd_keys_are_unchanged_and_bright_pixels_do_not_wrap(sink, root):
    for key in ODD_KEYS:
        file = sink.files(key)[100]
        assert pixels(file).min() == 255
        assert isinstance(file, bytes) or file.resolve().is_relative_to(root)
    assert list(root.parent.iterdir()) == [root]


def test_video(sink):
    frames, delays, loop = gif(sink.files("gif")[100])
    assert (frames.shape, sum(delays), loop) == ((30, 33, 47, 3), 1000, 0)
    if isinstance(sink, TensorBoard):
        assert len(gif(sink.files("mp4")[100])[0]) == 8
    else:
        frames, stream = mp4(sink.files("mp4")[100])
        assert (frames.shape, stream) == ((8, 34, 48, 3), ("h264", "yuv420p", 8))


def test_stereo_audio(sink):
    for key in ("wav", "flac"):
        samples, rate = sound(sink.audio(key)[100])
        assert rate == 16000
        np.testing.assert_array_equal(samples, STEREO)


def test_histograms(sink):
    assert (sink.counts("histogram"), sink.counts("constant")) == ([1, 2], [2])


def test_text_is_shown_as_typed(sink):
    shown = sink.text("text")
    assert shown == TEXT or (isinstance(sink, TensorBoard) and shown == TEXT.replace("\x1b", "?"))


class WatchedWandb(distlog.sinks.Wandb):
    has_started = False

    def write(self, record):
        super().write(record)
        self.has_started = True


def fall_behind(rank, directory):
    with quiet(directory, sinks=["tensorboard", wandb := WatchedWandb()], timeout=3) as log:
        for step in range(1, 7):
            if rank == 1 and step == 3:
                until(lambda: 6 in written(directory))  # without this rank
            log.scalar("loss", float(rank))
            log.step(tokens=10)
        until(lambda: written(directory, "total/tokens").get(6) == 120)
        until(lambda: rank or wandb.has_started)  # which may take longer than the timeout


@pytest.mark.ranks
def test_a_late_ranks_share_reaches_every_sink(tmp_path):
    on_ranks(2, fall_behind, tmp_path)
    assert alerts(tmp_path, "late")
    board, wandb = TensorBoard(tmp_path), Wandb(tmp_path)
    for sink in Directory(tmp_path), board, wandb:
        assert sink.series("loss") == dict.fromkeys(range(1, 7), 0.5)
        assert sink.series("total/tokens") == {step: 20 * step for step in range(1, 7)}
    assert len(board.events.Scalars("loss")) == sum("loss" in r for r in wandb.run.history) == 6
    assert board.series("distlog/missing_ranks") == wandb.series("distlog/missing_ranks") == {}


def test_an_export_has_attached_values_and_marks_but_nothing_hidden(tmp_path, capsys):
    rows = [row(1, {"loss": 1}), row(2, {"loss": 9}), row(3, {"loss": 9})]
    rows += [row(2, {"loss": 2, "_missing": [1]}, attempt=1)]
    attempts = [attempt(status="crashed"), attempt(1, start_step=1, world_size=2)]
    write_run(tmp_path, rows, attempts=attempts, events=[alert("crash", 3, "oops")])
    write_run(tmp_path / "attached/eval", [row(1, {"score": 7})])
    for to in "tensorboard", "wandb":
        assert main(["export", str(tmp_path), "--to", to]) == 0
    wandb = Wandb(tmp_path / "export/wandb")
    for sink in TensorBoard(tmp_path / "export"), wandb:
        found = [sink.series(key) for key in ("loss", "score", "distlog/missing_ranks")]
        assert found == [{1: 1, 2: 2}, {1: 7}, {2: 1}]
    assert wandb.run.of_type("exit")[0].exit_code == 0
    capsys.readouterr()
    assert main(["export", str(tmp_path), "--to=csv", "--out=-"]) == 0
    header = '"_step","loss","score","distlog/missing_ranks"'
    assert capsys.readouterr().out.split() == [header, "1,1,7,", "2,2,,1"]
