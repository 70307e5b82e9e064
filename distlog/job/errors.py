"""The errors of collectives."""

from collections.abc import Iterable


class RankMismatchError(RuntimeError):
    """Ranks disagreed in a way that has no answer. Every rank raises it; later calls work."""


class RankTimeoutError(TimeoutError):
    """Some ranks never reached a collective. `missing` lists their global ranks."""

    def __init__(self, message: str, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)
