"""A Logger's arguments, once checked."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from distlog.logger.write.derived import Formula
from distlog.primitives.every import Every
from distlog.sinks import Sink


@dataclasses.dataclass(frozen=True)
class Options:
    directory: Path
    every: Every
    total_steps: int | None
    config: dict[str, Any]
    sinks: list[Sink]
    ranks: tuple[int, ...] | None
    name: str
    peak_flops: float | Literal["auto"] | None
    timeout: float
    stall_after: float | None
    is_watched: Callable[[str], object] | None
    system: bool
    signals: bool
    formulas: dict[str, Formula] = dataclasses.field(default_factory=dict)

    @property
    def writer_rank(self) -> int:
        return self.ranks[0] if self.ranks else 0
