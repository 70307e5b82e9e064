"""Choosing the few keys to show first."""

from collections.abc import Sequence

from distlog.run.keys import is_automatic, is_companion, natural_key
from distlog.run.reading.history import History


def main_keys(histories: Sequence[History], most: int) -> list[str]:
    """The training loss, a phase's loss, other results of phases, and then the rest."""
    keys = {key for history in histories for key in history.keys}
    phases = tuple(f"{name}/" for one in histories for name in one.columns.phases if name)

    def importance(key: str) -> tuple[object, ...]:
        is_loss, in_phase = key.lower().rpartition("/")[2] == "loss", key.startswith(phases)
        kind = in_phase if is_loss else 2 if in_phase else 3 if "loss" in key.lower() else 4
        return kind, key.count("/"), natural_key(key)

    own = (key for key in keys if not (is_automatic(key) or is_companion(key, keys)))
    return sorted(own, key=importance)[:most]
