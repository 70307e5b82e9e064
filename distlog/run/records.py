"""What sinks receive."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeAlias, get_args


@dataclass(frozen=True, slots=True)
class Row:
    """A window or a point, merged over `ranks` ranks. `phase` is None for training.

    A key may come again for a step that it has had, or for an earlier one: the latest value counts.
    A row that lacks the ranks in `missing` has no sums, counts, totals or rates. `logged_at` is
    the count at which a point for a later step was logged, and otherwise None.
    """

    step: int
    values: Mapping[str, float]
    phase: str | None = None
    time: float = 0.0
    attempt: int = 0
    ranks: int = 1
    missing: tuple[int, ...] = ()
    logged_at: int | None = None


@dataclass(frozen=True, slots=True)
class Media:
    """An encoded "image", "video" or "audio" file. An mp4 has a GIF `preview`, a FLAC a WAV."""

    step: int
    key: str
    kind: str
    path: Path
    preview: Path | None = None
    captions: tuple[str, ...] = ()
    time: float = 0.0


@dataclass(frozen=True, slots=True)
class Text:
    step: int
    key: str
    text: str
    time: float = 0.0


@dataclass(frozen=True, slots=True)
class Table:
    """Equally long columns by name. A cell is text, a number or None."""

    step: int
    key: str
    columns: Mapping[str, tuple[str | float | None, ...]]
    time: float = 0.0


@dataclass(frozen=True, slots=True)
class Histogram:
    """`counts[i]` values lie from `edges[i]` to `edges[i + 1]`; `non_finite` more lie nowhere."""

    step: int
    key: str
    counts: tuple[int, ...]
    edges: tuple[float, ...]
    non_finite: int = 0
    time: float = 0.0


@dataclass(frozen=True, slots=True)
class Message:
    """`level` is "info", "warning", "error" or "critical"."""

    step: int
    rank: int
    level: str
    text: str
    time: float = 0.0


@dataclass(frozen=True, slots=True)
class Alert:
    """Something that distlog noticed about `ranks`. docs/alerts.md lists the kinds.

    `message` is for people. Programs read the other fields, which hold what is known of these:

    Attributes:
        attempt: The attempt that raised it.
        hosts: The hosts of `ranks`, each once.
        key: The key that it is about.
        since: The step at which the trouble began, if that was before `step`.
        signal: The name of the signal that ended a rank, such as "SIGTERM".
        summary: The message without its advice and stacks, on one line.
    """

    kind: str
    step: int
    ranks: tuple[int, ...]
    message: str
    time: float = 0.0
    attempt: int = 0
    hosts: tuple[str, ...] = ()
    key: str | None = None
    since: int | None = None
    signal: str | None = None
    summary: str = ""


@dataclass(frozen=True, slots=True)
class Config:
    """The whole config again, after `log_hyperparams` has added to it."""

    step: int
    config: Mapping[str, Any]
    time: float = 0.0


Record: TypeAlias = Row | Media | Text | Table | Histogram | Message | Alert | Config


@dataclass(frozen=True, slots=True)
class Progress:
    """Where the writer is now. `seconds_left` counts phases, and is None while unknown.

    `start_is_inferred` says that `start_step` is only a guess from the steps that Fabric was given.
    """

    start_step: int = 0
    step: int = 0
    phase: str | None = None
    seconds_left: float | None = None
    start_is_inferred: bool = False


@dataclass(frozen=True, slots=True)
class RunInfo:
    """What a sink is told when it opens.

    `last_step` is the furthest that earlier attempts got. `progress()` may be called at any time,
    from any thread; its `start_step` is final once the first training row has arrived.
    `timeout` is the Logger's: the seconds that its `close()` waits for a sink.
    """

    directory: Path
    run_id: str
    name: str
    attempt: int
    config: Mapping[str, Any]
    world_size: int
    total_steps: int | None = None
    last_step: int = 0
    progress: Callable[[], Progress] = Progress
    timeout: float = 30.0


def count_of(row: Row) -> int:
    """How far training had got: a point may be for a later step."""
    return row.step if row.logged_at is None else row.logged_at


def _restore(record: Any, state: list[Any]) -> None:
    """A pickle from an earlier version lacks the last fields, which get their defaults."""
    for place, field in enumerate(fields(record)):
        value = state[place] if place < len(state) else field.default
        object.__setattr__(record, field.name, value)


for _kind in (*get_args(Record), Progress, RunInfo):
    _kind.__setstate__ = _restore  # type: ignore[union-attr]
