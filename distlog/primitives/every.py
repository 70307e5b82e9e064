"""A schedule with no state."""

import dataclasses

from distlog.job.checks import whole_number


@dataclasses.dataclass(frozen=True)
class Every:
    """True at the positive multiples of `n`. Local; never waits for the device.

    `warmup` adds the powers of two below `n`, and `first` adds step 0. `n=0` never fires.

    >>> [step for step in range(21) if Every(10, warmup=True)(step)]
    [1, 2, 4, 8, 10, 20]
    """

    n: int
    _: dataclasses.KW_ONLY
    warmup: bool = False
    first: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number("Every: n", self.n))

    def __call__(self, step: int) -> bool:
        return next_due(self, int(step) - 1) == step


def next_due(every: Every, after: int) -> int | None:
    """The first step beyond `after` at which `every` fires, or None if there is none."""
    if every.n == 0:
        return None
    if after < 0 and every.first:
        return 0
    after = max(after, 0)
    multiple = (after // every.n + 1) * every.n
    power = 1 << after.bit_length()
    return power if every.warmup and power < every.n else multiple
