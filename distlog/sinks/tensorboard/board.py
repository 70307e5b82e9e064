"""Records as TensorBoard's tags and values, and what a resume changes of them."""

import contextlib
import functools
import html
import io
import json
import math
import re
import struct
import wave
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from distlog.run import keys as names
from distlog.run.config import flatten
from distlog.run.reading.columns import ATTACHED, Series
from distlog.run.reading.history import History, Item
from distlog.run.reading.run import history_of, read
from distlog.run.records import (
    Alert,
    Config,
    Histogram,
    Media,
    Record,
    Row,
    RunInfo,
    Table,
    Text,
    count_of,
)
from distlog.sinks.formatting import cell, utf8
from distlog.sinks.revisions import MISSING_KEY, Marks, Ordinals, missing_ranks
from distlog.sinks.tensorboard.event_log import Curve, EventLog, TagPoint, Value

_ALERTS = "distlog/alerts"
_MOST_ALERTS = 20  # at one step
# TensorBoard lists groups in the order of their names, and this one comes last.
_WORST = "~worst/"


class Board:
    def __init__(self, directory: Path, info: RunInfo) -> None:
        self._info = info
        self._log = EventLog(directory, info.attempt)
        self._row_event = functools.lru_cache(64)(_RowEvent)  # rows repeat their keys
        self._marks = Marks()
        self._ordinals = Ordinals()
        self._alerts: dict[int, list[Alert]] = {}  # by step
        self._resume = _Resume(self._log, info, self._alerts) if info.attempt else None
        self._add_config(info.config)

    def add(self, record: Record) -> None:
        if isinstance(record, Row):
            self._add_row(record)
        elif isinstance(record, Item):
            self._add_item(record)
        elif isinstance(record, Alert):
            self._log.set(record.step, record.time, _alert_text(_file(record, self._alerts)))
        elif isinstance(record, Config):
            self._add_config(record.config)

    def flush(self, *, is_last: bool = False) -> None:
        self._log.flush(is_last=is_last)

    def _add_row(self, row: Row) -> None:
        if self._resume:
            self._resume.before(row, row.values)
        event = self._row_event(tuple(row.values))
        self._log.set_all(event.filled(row), event.tags)
        if missing := self._marks.of(row):
            self._log.set(row.step, row.time, _scalar(MISSING_KEY, missing))
        elif missing == 0:
            self._log.remove(row.step, MISSING_KEY)

    def _add_item(self, item: Item) -> None:
        makers = _makers(item, self._ordinals)
        values = [make() for make in makers.values()]
        if self._resume:
            self._resume.before(item, [item.key])
            if item.key in makers:  # it is the first at its key and step
                self._resume.make_room(item)
            self._resume.spare(item.step, makers)
        for value in values:
            self._log.set(item.step, item.time, value)

    def _add_config(self, config: Mapping[str, Any]) -> None:
        if flat := {utf8(key): _hparam(value) for key, value in flatten(config, ".").items()}:
            # With the id, since TensorBoard would average two trials of one name.
            trial = utf8(f"{self._info.directory.name} ({self._info.run_id[:6]})")
            self._log.set_hparams(hparams_pb(flat, trial).SerializeToString())


class _RowEvent:
    """An event for rows with these keys. Filling it in again is much quicker than making one."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        every = frozenset(keys)
        self.tags = [_tag(key, every) for key in keys]
        self._event = Event()
        self._scalars: dict[str, Value] = {}
        self._texts: dict[str, Any] = {}  # ranks and steps, which make no curve
        for key, tag in zip(keys, self.tags, strict=True):
            value = self._event.summary.value.add(tag=tag)
            if names.is_position(key, every):
                value.CopyFrom(_position(tag, 0))
                self._texts[key] = value.tensor.string_val
            else:
                self._scalars[key] = value

    def filled(self, row: Row) -> Any:
        self._event.step = row.step
        self._event.wall_time = row.time
        for key, value in self._scalars.items():
            value.simple_value = float(row.values[key])
        for key, texts in self._texts.items():
            texts[0] = b"%.0f" % row.values[key]
        return self._event


class _Wanted(NamedTuple):
    """What a tag should show, in step order. `scalars` is None for anything else."""

    steps: NDArray[Any]
    times: NDArray[Any]
    scalars: NDArray[Any] | None
    make: Callable[[int], Value]  # the value with this number


class _Resume:
    """Makes the earlier attempts' files show what `read` does, and then hides what it will hide.

    Those files may lack the last rows of a job that was killed, or the rows of an attempt that had
    no such sink, or what was attached to the run since.
    """

    def __init__(self, log: EventLog, info: RunInfo, alerts: dict[int, list[Alert]]) -> None:
        self._log = log
        self._progress = info.progress
        self._is_inferred = False
        self._has_hidden = False
        # The tags that go with each key: its worst values, further items and captions.
        self._families: defaultdict[str, set[str]] = defaultdict(set)
        # By tag and step, the count at which a point was logged, where that is not its step. It
        # is -inf for what no resume hides: attached values, and this attempt's own.
        self._counts: dict[tuple[str, int], float] = {}
        self._first_steps: dict[str, int] = {}  # of this attempt, by key
        self._hidden_from: dict[str, int] = {}  # by tag
        with contextlib.suppress(OSError, ValueError):  # the run directory reports its own faults
            shown = log.load()
            self._catch_up(history_of(read(info.directory)), shown, alerts)

    def before(self, record: Row | Item, keys: Collection[str]) -> None:
        """Hide what this record makes `read` hide. Call it before writing the record."""
        if self._has_hidden:
            return
        step = record.step
        if isinstance(record, Row) and record.attempt == ATTACHED:
            self._counts.update({(_tag(key, keys), step): -math.inf for key in keys})
            return
        new = {key: step for key in keys if step < self._first_steps.get(key, math.inf)}
        self._first_steps |= new
        if self._is_inferred:
            self._hide_by_key(new)
            return
        progress = self._progress()
        if progress.start_is_inferred:
            self._is_inferred = True
            self._hide_by_key(self._first_steps)
        elif isinstance(record, Row):
            if record.phase is None and count_of(record) > progress.start_step:
                self._hide_after(progress.start_step or -1)
            else:
                self.spare(step, [_tag(key, keys) for key in keys])
                self.spare(step, [MISSING_KEY] * bool(record.missing))

    def spare(self, step: int, tags: Iterable[str]) -> None:
        if not (self._has_hidden or self._is_inferred):
            self._counts.update({(tag, step): -math.inf for tag in tags})

    def make_room(self, item: Item) -> None:
        """An earlier attempt may have had more items, or captions, at this key and step."""
        if not isinstance(item, Histogram):
            for tag in self._families.get(item.key, ()):
                self._log.remove(item.step, tag)

    def _hide_after(self, limit: int) -> None:
        def stays(tag: str, step: int) -> bool:
            return self._counts.get((tag, step), step) <= limit

        tags = (tag for tag in self._log.tags() if _is_from_steps(tag))
        self._log.remove_from(dict.fromkeys(tags, limit + 1), stays)
        self._has_hidden = True
        self._counts.clear()

    def _hide_by_key(self, first_steps: Mapping[str, int]) -> None:
        def stays(tag: str, step: int) -> bool:
            is_own = step >= self._hidden_from.get(tag, math.inf)
            return is_own or self._counts.get((tag, step)) == -math.inf

        firsts = {
            tag: first
            for key, first in first_steps.items()
            for tag in self._families.get(key, [key])
        }
        if firsts:
            self._log.remove_from(firsts, stays)
            self._hidden_from |= firsts

    def _catch_up(
        self, history: History, shown: dict[str, Curve], alerts: dict[int, list[Alert]]
    ) -> None:
        for alert in history.alerts:
            _file(alert, alerts)
        texts = [
            (step, some[-1].time, functools.partial(_alert_text, some))
            for step, some in alerts.items()
        ]
        self._match(_ALERTS, _wanted_items(texts), shown.pop(_ALERTS, Curve()))
        for wanted in self._rows(history), self._items(history):
            for tag, points in wanted:
                self._match(tag, points, shown.pop(tag, Curve()))
        for tag, curve in shown.items():
            if curve.steps and _is_from_steps(tag):
                self._log.rewrite(tag, curve.steps[0], [])

    def _match(self, tag: str, wanted: _Wanted, shown: Curve) -> None:
        """Write the tag again from the first point that differs."""
        size = min(len(wanted.steps), len(shown.steps))
        differs = wanted.steps[:size] != np.array(shown.steps)[:size]
        if wanted.scalars is None:
            differs |= wanted.times[:size] != np.array(shown.times)[:size]
        else:
            ours = wanted.scalars[:size]
            theirs = np.array(shown.scalars)[:size]
            differs |= (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        same = int(np.append(differs, True).argmax())

        def points() -> Iterator[TagPoint]:
            for n in range(same, len(wanted.steps)):
                with contextlib.suppress(OSError, EOFError, wave.Error):  # its file is damaged
                    yield TagPoint(wanted.steps.item(n), wanted.times.item(n), wanted.make(n))

        if firsts := [*wanted.steps[same : same + 1].tolist(), *shown.steps[same : same + 1]]:
            self._log.rewrite(tag, min(firsts), points())

    def _rows(self, history: History) -> Iterator[tuple[str, _Wanted]]:
        heads = history.heads
        counts = np.where(history.own, heads.counts, -np.inf)
        for key in history.keys:
            series = history.series(key)
            tag = _tag(key, history.keys)
            self._families[key].add(tag)
            self._families[names.leader(key, history.keys)].add(tag)
            for line in series.lines[counts[series.lines] != series.steps].tolist():
                self._counts[tag, heads.steps.item(line)] = counts.item(line)
            yield tag, _wanted_numbers(tag, series, history, names.is_position(key, history.keys))
        # The marks of a dead attempt go when its windows do.
        self._families[names.STEP_TIME] |= {names.STEP_TIME, MISSING_KEY}
        marks = missing_ranks(history, map(history.series, history.keys))
        yield MISSING_KEY, _wanted_numbers(MISSING_KEY, marks, history, is_position=False)

    def _items(self, history: History) -> Iterator[tuple[str, _Wanted]]:
        ordinals = Ordinals()
        by_tag: defaultdict[str, list[tuple[int, float, Callable[[], Value]]]] = defaultdict(list)
        for attempt, count, item in history.visible_events():
            assert isinstance(item, Item)
            for tag, make in _makers(item, ordinals).items():
                self._families[item.key].add(tag)
                if attempt == ATTACHED or count != item.step:
                    self._counts[tag, item.step] = -math.inf if attempt == ATTACHED else count
                by_tag[tag].append((item.step, item.time, make))
        return ((tag, _wanted_items(items)) for tag, items in by_tag.items())


def _wanted_numbers(tag: str, series: Series, history: History, is_position: bool) -> _Wanted:
    numbers = series.floats()
    with np.errstate(over="ignore"):
        scalars = None if is_position else numbers.astype(np.float32)
    make = _position if is_position else _scalar
    times = history.heads.times[series.lines]
    return _Wanted(series.steps, times, scalars, lambda n: make(tag, numbers.item(n)))


def _wanted_items(items: Sequence[tuple[int, float, Callable[[], Value]]]) -> _Wanted:
    """Of several at one step, the last counts."""
    by_step = {item[0]: item for item in items}
    kept = [by_step[step] for step in sorted(by_step)]
    steps = np.array([step for step, _, _ in kept], np.int64)
    times = np.array([when for _, when, _ in kept], float)
    return _Wanted(steps, times, None, lambda n: kept[n][2]())


def _is_from_steps(tag: str) -> bool:
    return tag not in (_ALERTS, SESSION_START_INFO_TAG)


def _tag(key: str, keys: Collection[str]) -> str:
    is_detail = names.is_companion(key, keys) or names.is_position(key, keys)
    return _WORST + key if is_detail else key


def _makers(item: Item, ordinals: Ordinals) -> dict[str, Callable[[], Value]]:
    """TensorBoard shows one item for each tag and step, so further ones get their own tags."""
    if isinstance(item, Histogram):  # one that comes again is a correction
        return {item.key: lambda: _histogram(item.key, item)}
    ordinal = ordinals.next(item.key, item.step)
    tag = item.key if ordinal == 1 else f"{item.key}/{ordinal}"
    if isinstance(item, Text):
        return {tag: lambda: _text(tag, item.text)}
    if isinstance(item, Table):
        return {tag: lambda: _table(tag, item)}
    makers = {tag: lambda: _media(tag, item)}
    if item.captions:
        makers[f"{tag}/captions"] = lambda: _text(f"{tag}/captions", "\n".join(item.captions))
    return makers


def _file(alert: Alert, by_step: dict[int, list[Alert]]) -> list[Alert]:
    """Add the alert to those of its step, which share one text, and return them."""
    alerts = by_step.setdefault(alert.step, [])
    if (alert.time, alert.message) not in [(one.time, one.message) for one in alerts]:
        alerts.append(alert)
        del alerts[:-_MOST_ALERTS]
    return alerts


def _alert_text(alerts: list[Alert]) -> Value:
    lines = (f"{alert.kind} (attempt {alert.attempt}): {alert.message}" for alert in alerts)
    return _text(_ALERTS, "\n".join(lines))


def _hparam(value: Any) -> Any:
    if isinstance(value, str):
        return utf8(value)
    return value if isinstance(value, bool | int | float) else json.dumps(value)


def _scalar(tag: str, number: float) -> Value:
    return Summary.Value(tag=tag, simple_value=number)


def _position(tag: str, number: float) -> Value:
    return _markdown(tag, f"{number:.0f}")


def _text(tag: str, text: str) -> Value:
    # TensorBoard renders Markdown, so the text goes inside a fence longer than any of its own.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return _markdown(tag, f"{fence}\n{text}\n{fence}")


def _table(tag: str, table: Table) -> Value:
    # As HTML on one line, inside which Markdown interprets nothing.
    def line(kind: str, cells: Iterable[str | float | None]) -> str:
        texts = (re.sub("\r\n?|\n", "<br>", html.escape(cell(one))) for one in cells)
        return "<tr>" + "".join(f"<{kind}>{text}</{kind}>" for text in texts) + "</tr>"

    head = line("th", table.columns)
    body = "".join(line("td", cells) for cells in zip(*table.columns.values(), strict=True))
    return _markdown(tag, f"<table><thead>{head}</thead><tbody>{body}</tbody></table>")


def _markdown(tag: str, markdown: str) -> Value:
    value = Summary.Value(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(utf8(markdown).encode())
    return value


def _media(tag: str, media: Media) -> Value:
    from PIL import Image

    value = Summary.Value(tag=tag)
    data = (media.preview or media.path).read_bytes()
    if media.kind == "audio":
        with wave.open(io.BytesIO(data)) as sound:
            value.audio.sample_rate = sound.getframerate()
            value.audio.num_channels = sound.getnchannels()
            value.audio.length_frames = sound.getnframes()
        value.audio.content_type = "audio/wav"
        value.audio.encoded_audio_string = data
        return value
    with Image.open(io.BytesIO(data), formats=("PNG", "GIF")) as picture:
        value.image.width, value.image.height = picture.size
        value.image.colorspace = {"L": 1, "RGBA": 4}.get(picture.mode, 3)
    value.image.encoded_image_string = data
    return value


def _histogram(tag: str, histogram: Histogram) -> Value:
    """Without the sum and the sum of squares, which bins do not know and TensorBoard ignores."""
    counts = histogram.counts
    edges = histogram.edges
    # In protobuf's wire format, since filling a repeated field takes over twice as long. A field's
    # first byte is 8 times its number, plus 1 for a double or 2 for a run of bytes.
    size = 8 * len(counts)
    length = bytes([size & 127 | 128, size >> 7 & 127 | 128, size >> 14 & 127 | 128, size >> 21])
    value = Summary.Value(tag=tag)
    value.histo.ParseFromString(
        struct.pack("<BdBdBd", 9, edges[0], 17, edges[-1], 25, sum(counts))  # min, max, num
        + struct.pack(f"<B4s{len(counts)}d", 50, length, *edges[1:])  # bucket_limit
        + struct.pack(f"<B4s{len(counts)}d", 58, length, *counts)  # bucket
    )
    return value
