"""The stage that gives `spike` alerts for watched keys."""

from collections.abc import Iterator

from distlog.logger.health.spikes import SpikeDetector
from distlog.logger.write.rows import DraftRow, Finding
from distlog.sinks.formatting import number

_MOST_KEYS = 100_000


class SpikeWatch:
    def __init__(self) -> None:
        self._detectors: dict[str, SpikeDetector] = {}

    def __call__(self, row: DraftRow) -> Iterator[Finding]:
        if not row.is_first:
            return
        if len(self._detectors) > _MOST_KEYS:
            self._detectors.clear()
        found = []
        for key, by_rank in row.automatic.watched.items():
            detector = self._detectors.get(key) or SpikeDetector()
            self._detectors[key], highest = detector, row.automatic.values[f"{key}_max"]
            each = by_rank.values()
            mean = sum([one.total for one in each]) / sum([one.weight for one in each])
            if (usual := detector.see(mean, highest, sum([one.steps for one in each]))) is not None:
                found.append((key, highest, usual))
        for key, highest, usual in found[:10]:
            rank, step = (int(row.automatic.values[f"{key}_max_{of}"]) for of in ("rank", "step"))
            message = (
                f"{key!r} reached {number(highest)} on rank {rank} at step {step}; it has lately "
                f"been about {number(usual)}"
            )
            yield Finding("spike", message, [rank], step)
