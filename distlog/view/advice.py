"""The one thing that would most shorten a run."""

import numpy as np

from distlog.run.reading.history import History
from distlog.run.reading.run import Run, history_of

# Shares of the time that the job was up. Every run spends some on validation, and means to.
_LEAST_SHARE, _LEAST_PHASE_SHARE = 0.1, 0.2


def most_worth_fixing(run: Run, spent: dict[str, float]) -> str | None:
    """`spent` is the run's `time_spent`. The shares in the text are of all of it."""
    whole = sum(spent.values())
    if not spent["training"] + spent["data"] + spent["repeated"]:
        return None
    costs = [
        (
            spent["data"],
            _LEAST_SHARE,
            "waiting for data",
            "Give the loader more workers, or prefetch.",
        ),
        (
            spent["repeated"],
            _LEAST_SHARE,
            "repeating steps after a restart",
            "Save checkpoints more often.",
        ),
    ]
    for name, seconds in spent.items():
        if name.startswith("phase/"):
            what = f"the phase {name.removeprefix('phase/')!r}"
            costs.append(
                (seconds, _LEAST_PHASE_SHARE, what, "Run it less often, or on more ranks.")
            )
    for rank, key, seconds in _stragglers(run):
        host = history_of(run).attempts[-1].host(rank)
        what = f"waiting for rank {rank}{f' on {host}' if host else ''}, a straggler in {key},"
        costs.append((min(seconds, whole), _LEAST_SHARE, what, "Look at its data, card and host."))
    enough = [cost for cost in costs if cost[0] >= cost[1] * (whole - spent["down"])]
    if not enough:
        return None
    seconds, _, what, remedy = max(enough)
    return f"{what} took {seconds / whole:.0%} of the time. {remedy}"


def _stragglers(run: Run) -> list[tuple[int, str, float]]:
    """For each rank and timer that an alert blamed, about how long the others waited."""
    history = history_of(run)
    blamed = {
        (rank, key)
        for alert in run.alerts
        if alert.kind == "straggler"
        for key in history.keys
        if alert.message.startswith(f"{key} ")
        for rank in alert.ranks
    }
    excess = {key: _excess_by_rank(history, key) for key in {key for _, key in blamed}}
    return [(rank, key, excess[key].get(rank, 0)) for rank, key in blamed]


def _excess_by_rank(history: History, key: str) -> dict[int, float]:
    """The seconds by which each rank, while it was the slowest, exceeded the others' mean."""
    mean = history.series(key)
    ranks = history.heads.ranks[mean.lines]
    counts = np.diff(mean.steps, prepend=history.attempts[0].start_step).clip(0)
    above = history.series(f"{key}_max").at(mean.steps) - mean.floats()
    seconds = np.nan_to_num(above * ranks / np.maximum(ranks - 1, 1) * counts, posinf=0)
    slowest = history.series(f"{key}_max_rank").at(mean.steps)
    known = set(slowest[np.isfinite(slowest)].tolist())
    return {int(rank): float(seconds[slowest == rank].sum()) for rank in known}
