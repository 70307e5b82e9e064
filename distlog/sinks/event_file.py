"""Records as TensorBoard events.

TensorBoard's own writer blocks at ten queued events, and its pure-Python checksum holds the GIL
at 2-6 MB/s, so the framing is done here.
"""

import html
import io
import itertools
import json
import re
import struct
import time
import wave
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from distlog.job.checks import MAX_KEYS
from distlog.run.config import flatten
from distlog.run.records import Alert, Histogram, Media, Record, Row, Table, Text
from distlog.run.writing.appender import Appender
from distlog.sinks.formatting import cell

try:
    from google_crc32c import value as crc32c
except ImportError:
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c


class EventFile:
    def __init__(self, path: Path) -> None:
        header = _framed(Event(wall_time=time.time(), file_version="brain.Event:2"))
        self._appender = Appender(path, header)
        self._alerts: list[Alert] = []
        self._latest: dict[str, tuple[int, int]] = {}  # each key's step, and its items at that step

    def flush(self) -> None:
        self._appender.flush()

    def purge_from(self, step: int) -> None:
        start = SessionLog(status=SessionLog.START)
        self._appender.add(_framed(Event(wall_time=time.time(), step=step, session_log=start)))

    def add_config(self, config: Mapping[str, Any]) -> None:
        flat = {key: _hparam(value) for key, value in flatten(config, ".").items()}
        if flat:
            event = Event(wall_time=time.time())
            event.summary.ParseFromString(hparams_pb(flat).SerializeToString())
            self._appender.add(_framed(event))

    def add(self, record: Record) -> None:
        event = Event(wall_time=record.time, step=record.step)
        add = event.summary.value.add
        if isinstance(record, Row):
            for key, value in record.values.items():
                add(tag=key, simple_value=float(value))
        elif isinstance(record, Media):
            _fill_media(add(tag=(tag := self._tag(record))), record)
            if record.captions:
                _fill_text(add(tag=f"{tag}/captions"), "\n".join(record.captions))
        elif isinstance(record, Histogram):
            _fill_histogram(add(tag=record.key).histo, record)
        elif isinstance(record, Text):
            _fill_text(add(tag=self._tag(record)), record.text)
        elif isinstance(record, Table):
            _fill_table(add(tag=self._tag(record)), record)
        elif isinstance(record, Alert):
            # A point replaces its tag's points from that step on, so alerts never go backwards,
            # and each repeats the earlier ones of its step.
            if self._alerts and record.step > max(alert.step for alert in self._alerts):
                self._alerts.clear()
            self._alerts = [*self._alerts[-19:], record]
            event.step = max(alert.step for alert in self._alerts)
            text = "\n".join(f"{alert.kind}: {alert.message}" for alert in self._alerts)
            _fill_text(add(tag="distlog/alerts"), text)
        self._appender.add(_framed(event))

    def _tag(self, item: Media | Text | Table) -> str:
        """TensorBoard shows one item for each tag and step, so further ones get their own tags."""
        step, count = self._latest.pop(item.key, (None, 0))
        count = count + 1 if step == item.step else 1
        self._latest[item.key] = item.step, count
        if len(self._latest) > MAX_KEYS:
            del self._latest[next(iter(self._latest))]
        return item.key if count == 1 else f"{item.key}/{count}"


def _framed(event: Any) -> bytes:
    payload = event.SerializeToString()
    length = struct.pack("<Q", len(payload))
    return b"".join([length, _checksum(length), payload, _checksum(payload)])


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _hparam(value: Any) -> Any:
    if isinstance(value, str):
        return _utf8(value).decode()
    return value if isinstance(value, bool | int | float) else json.dumps(value)


def _fill_text(value: Any, text: str) -> None:
    # TensorBoard renders Markdown, so the text goes inside a fence longer than any of its own.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    _fill_markdown(value, f"{fence}\n{text}\n{fence}")


def _fill_table(value: Any, table: Table) -> None:
    # As HTML on one line, inside which Markdown interprets nothing.
    def line(tag: str, cells: Iterable[str | float | None]) -> str:
        texts = (re.sub("\r\n?|\n", "<br>", html.escape(cell(one))) for one in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    head = line("th", table.columns)
    body = "".join(line("td", cells) for cells in zip(*table.columns.values(), strict=True))
    _fill_markdown(value, f"<table><thead>{head}</thead><tbody>{body}</tbody></table>")


def _fill_markdown(value: Any, markdown: str) -> None:
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(_utf8(markdown))


def _fill_media(value: Any, media: Media) -> None:
    data = (media.preview or media.path).read_bytes()
    if media.kind == "audio":
        with wave.open(io.BytesIO(data)) as sound:
            value.audio.sample_rate = sound.getframerate()
            value.audio.num_channels = sound.getnchannels()
            value.audio.length_frames = sound.getnframes()
        value.audio.content_type, value.audio.encoded_audio_string = "audio/wav", data
        return
    with Image.open(io.BytesIO(data), formats=("PNG", "GIF")) as picture:
        value.image.width, value.image.height = picture.size
        value.image.colorspace = {"L": 1, "RGBA": 4}.get(picture.mode, 3)
    value.image.encoded_image_string = data


def _fill_histogram(proto: Any, histogram: Histogram) -> None:
    edges, counts = histogram.edges, histogram.counts
    middles = [low / 2 + high / 2 for low, high in itertools.pairwise(edges)]
    proto.min, proto.max, proto.num = edges[0], edges[-1], sum(counts)
    proto.sum = sum(n * x for n, x in zip(counts, middles, strict=True))
    proto.sum_squares = sum(n * x * x for n, x in zip(counts, middles, strict=True))
    proto.bucket_limit.extend(edges[1:])
    proto.bucket.extend(counts)
