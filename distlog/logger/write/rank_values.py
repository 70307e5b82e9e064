"""Values by rank for the run directory, within a budget of bytes."""

import math

import numpy as np

from distlog.job.device.readback import Array
from distlog.logger.send.partial import Heading
from distlog.logger.write.by_rank import ByRank
from distlog.run.writing.directory import RankValues

MOST_UNMERGED = 64  # ranks
BYTES_PER_SECOND, FIRST_BYTES = 1_100, 4_000_000  # under 100 MB a day
_CELL = 12  # bytes, at most, for five digits with a sign, an exponent and a comma


class _Merged:
    """Neighbouring windows: the mean of each rank's values, or the highest of its peaks."""

    def __init__(self, size: int) -> None:
        self.step = 0
        self.windows = 0
        self._size = size
        self._columns: dict[str, tuple[Array, Array]] = {}

    @property
    def cost(self) -> int:
        return 200 + sum(len(key) + _CELL * self._size for key in ("_ranks", *self._columns))

    def add(self, step: int, by_rank: dict[str, ByRank[float]]) -> None:
        self.step, self.windows = step, self.windows + 1
        for key, (ranks, values) in by_rank.items():
            if key not in self._columns:
                self._columns[key] = np.zeros(self._size), np.zeros(self._size)
            (totals, counts), index = self._columns[key], np.array(ranks)
            if key.startswith("memory/") or key.endswith("_max"):
                totals[index] = np.maximum(np.where(counts[index], totals[index], -np.inf), values)
                counts[index] = 1
            else:
                totals[index] += values
                counts[index] += 1

    def record(self, phase: str) -> RankValues:
        ranks = np.flatnonzero(sum(counts for _, counts in self._columns.values()))
        columns = {
            key: _five_digits(totals[ranks], counts[ranks])
            for key, (totals, counts) in self._columns.items()
        }
        return RankValues(self.step, phase or None, self.windows, ranks.tolist(), columns)


def _five_digits(totals: Array, counts: Array) -> list[float | None]:
    with np.errstate(all="ignore"):
        means = totals / counts
        shifts = 4 - np.floor(np.log10(np.abs(means)))
        # Powers of ten are exact up to 1e22, so these come out as the short decimals they are.
        up, down = 10 ** np.clip(shifts, 0, 22), 10 ** np.clip(-shifts, 0, 22)
        cells: list[float | None] = (np.rint(means * up / down) * down / up).tolist()
    for place in np.flatnonzero(~(np.abs(shifts) <= 22) & (means != 0)).tolist():
        cells[place] = float(f"{means[place]:.5g}") if counts[place] else None
    return cells


class RankValueLog:
    def __init__(self, ranks: int, highest_rank: int, now: float) -> None:
        self._merges = ranks > MOST_UNMERGED
        self._size = highest_rank + 1
        self._waiting: dict[str, _Merged] = {}
        self._began = now
        self._spent = 0  # bytes

    def add(
        self, name: Heading, by_rank: dict[str, ByRank[float]], is_first: bool
    ) -> list[RankValues]:
        """The lines to write at once."""
        if by_rank and not self._merges:
            ranks = sorted({rank for own in by_rank.values() for rank in own.ranks})
            columns = {
                key: own.values if own.ranks == ranks else [*map(own.as_dict().get, ranks)]
                for key, own in by_rank.items()
            }
            return [RankValues(name.step, name.phase or None, 1, ranks, columns)]
        if by_rank and is_first:
            with np.errstate(all="ignore"):
                self._waiting.setdefault(name.phase, _Merged(self._size)).add(name.step, by_rank)
        return []

    def due(self, now: float, *, final: bool = False) -> list[RankValues]:
        """The merged lines that the budget now has room for, the oldest first."""
        budget = math.inf if final else FIRST_BYTES + BYTES_PER_SECOND * (now - self._began)
        lines = []
        for phase, merged in list(self._waiting.items()):
            if self._spent + merged.cost > budget:
                break
            self._spent += merged.cost
            lines.append(self._waiting.pop(phase).record(phase))
        return lines
