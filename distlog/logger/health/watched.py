"""The stage that gives `spike` alerts for watched keys."""

from collections.abc import Iterator

from distlog.logger.health.spikes import SpikeDetector
from distlog.logger.send.partial import Rule
from distlog.logger.write.rows import Draft, Finding
from distlog.sinks.formatting import number

_MOST_KEYS = 100_000


class SpikeWatch:
    def __init__(self) -> None:
        self._detectors: dict[str, SpikeDetector] = {}

    def __call__(self, row: Draft) -> Iterator[Finding]:
        steps = row.partial.by_rank.get((Rule.STEPS, ""))
        if not (row.is_first and steps):
            return
        if len(self._detectors) > _MOST_KEYS:
            self._detectors.clear()
        found = []
        for (rule, key), measure in row.partial.by_rank.items():
            if rule is Rule.HIGHEST and key in row.values:
                detector = self._detectors.get(key) or SpikeDetector()
                self._detectors[key], highest = detector, row.automatic.values[f"{key}_max"]
                samples = max(round(max(steps.first) * len(measure.ranks)), 1)
                if (usual := detector.see(row.values[key], highest, samples)) is not None:
                    found.append((key, highest, usual))
        for key, highest, usual in found[:10]:
            rank, step = (int(row.automatic.values[f"{key}_max_{of}"]) for of in ("rank", "step"))
            message = (
                f"{key!r} reached {number(highest)} on rank {rank} at step {step}; it has lately "
                f"been about {number(usual)}"
            )
            yield Finding("spike", message, [rank], step)
