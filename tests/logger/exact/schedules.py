"""Random training jobs as plain data, and the rows that the manual promises for them.

Nothing here uses distlog. A job is a list of attempts, and an attempt has a list of calls for each
rank. Values are multiples of 1/8, so that sums are exact in any order.
"""

import dataclasses
import math
import random
from collections import defaultdict
from fractions import Fraction
from typing import NamedTuple

import numpy as np

RANKS, NAMES = 3, ["web", "code", "books"]
OPS = {"loss": "mean", "acc": "mean", "n": "sum", "low": "min", "high": "max", "lr": "last"}
OPS |= {"source": "mean", "load": "sum", "reward": "distribution"}
OPS |= {"score": "mean", "note": "last"}  # recorded only between a step and a flush or close
TRAINING_KEYS = list(OPS)[:-2]


class Record(NamedTuple):
    key: str
    values: np.ndarray
    weight: object = None
    by: object = None

    def samples(self):
        """(key, value, weight) for each sample that counts, in order."""
        shape = self.values.shape
        weights = np.broadcast_to(1 if self.weight is None else self.weight, shape)
        places = np.arange(len(NAMES)) if self.key == "load" else self.by
        places = np.broadcast_to(0 if places is None else places, shape)
        for value, weight, place in zip(
            *(array.ravel().tolist() for array in (self.values, weights, places)), strict=True
        ):
            if weight and place >= 0:
                name = f"/{NAMES[place]}" if self.key in ("source", "load") else ""
                yield self.key + name, value, +weight


@dataclasses.dataclass
class Attempt:
    start: int
    every: int
    calls: list  # for each rank
    late_rank: int | None


def random_record(chance, key):
    numbers = np.random.default_rng(chance.getrandbits(32))
    is_one = key not in ("source", "load", "reward") and chance.random() < 0.5
    shape = () if is_one else (chance.choice([1, 2, 4, 4, 4, 400]), len(NAMES))
    values = np.asarray(numbers.integers(8, 40, shape))
    values = values if key in ("n", "load") else np.asarray(values / 8)
    axes = tuple(chance.choice([1, size]) for size in shape)
    weight = chance.choice([None, np.asarray(numbers.integers(0, 4, axes))])
    if weight is not None and (key == "reward" or chance.random() < 0.5):
        weight = np.asarray(weight > 0)
    by = numbers.integers(-1, len(NAMES), chance.choice([shape, axes])) if key == "source" else None
    return Record(key, values, weight, by)


def random_job(seed):
    chance, job, start = random.Random(seed), [], 0
    for _ in range(chance.choice([1, 1, 2, 3])):
        steps, every = chance.randint(1, 14), chance.choice([1, 2, 3, 5, 50])
        counts = range(start + 1, start + steps + 1)
        flushes = {count for count in counts if chance.random() < 0.15}
        phases = {count for count in counts if chance.random() < 0.2}
        is_uneven = chance.random() < 0.4
        ends = [chance.choice(counts) if is_uneven else counts[-1] for _ in range(RANKS)]
        calls = [
            random_calls(chance, range(start + 1, end + 1), flushes, phases, end < max(ends))
            for end in ends
        ]
        late_rank = chance.choice([1, 2]) if chance.random() < 0.15 else None
        job.append(Attempt(start, every, calls, late_rank))
        start = chance.choice([max(ends), chance.randint(start + 1, max(ends))])
    return job


def random_calls(chance, counts, flushes, phases, closes_early):
    calls = []

    def records(keys, most):
        return [random_record(chance, chance.choice(keys)) for _ in range(chance.randint(0, most))]

    def maybe(probability, *call):
        calls.extend([call] * (chance.random() < probability))

    def enter_phases(count):
        while chance.random() < (0.5 if count in phases else 0.02):
            calls.append(("phase", "val", None, records(TRAINING_KEYS, 3)))
            maybe(0.3, "pause", chance.random())
        step = chance.choice([1, 4])
        maybe(0.04, "phase", f"old{step}", step, records(TRAINING_KEYS, 3))

    for count in counts:
        calls += [("record", record) for record in records(["loss", *TRAINING_KEYS], 4)]
        maybe(0.2, "pause", chance.random())
        calls.append(("step", chance.choice([chance.randint(0, 99), 2**53 + 1])))
        enter_phases(count)
        is_last = count == counts[-1]
        if chance.random() < (0.9 if count in flushes else 0.1) and not (is_last and closes_early):
            if not is_last:
                calls += [("record", record) for record in records(["note"], 1)]
            calls.append(("flush",))
            maybe(0.5, "pause", chance.random())
            enter_phases(count)
    return calls + [("record", record) for record in records(["score"], 2)]


class Sample(NamedTuple):
    rank: int
    step: int
    key: str
    value: float
    weight: float


def statistics(samples, prefix=""):
    """One process's results for samples that are in order of rank, and then of time."""
    by_key, row = defaultdict(list), {}
    for sample in samples:
        by_key[sample.key].append(sample)
    for key, own in by_key.items():
        values, op = [sample.value for sample in own], OPS[key.split("/")[0]]
        if op == "distribution":
            figures = {"count": len, "mean": np.mean, "std": np.std, "min": min, "max": max}
            row |= {f"{key}/{name}": figure(values) for name, figure in figures.items()}
            for percent in (50, 90, 99):
                row[f"{key}/p{percent}"] = sorted(values)[-(-percent * len(values) // 100) - 1]
            continue
        row[key] = {
            "mean": mean(own),
            "sum": sum(sample.value * sample.weight for sample in own),
            "min": min(values),
            "max": max(values),
            "last": [sample.value for sample in own if sample.rank == own[0].rank][-1],
        }[op]
    if "loss" in row and prefix == "val/":
        row["perplexity"] = math.exp(row["loss"])
    if "loss" in row and not prefix:
        by_step = defaultdict(list)
        for sample in by_key["loss"]:
            by_step[sample.rank, sample.step].append(sample)
        rank, step = max(by_step, key=lambda place: mean(by_step[place]))
        row |= {"loss_max": mean(by_step[rank, step]), "loss_max_rank": rank, "loss_max_step": step}
    return {prefix + key: value for key, value in row.items()}


def mean(samples):
    return sum(s.value * s.weight for s in samples) / sum(s.weight for s in samples)


@dataclasses.dataclass
class Window:
    rank: int
    samples: list = dataclasses.field(default_factory=list)
    tokens: int = 0
    steps: int = 0
    end: int = 0


def replay(attempt):
    """All ranks' windows, the samples of each phase and step, and where each rank flushed."""
    windows, phases, flushes = [], defaultdict(list), set()
    for rank, calls in enumerate(attempt.calls):
        count, window = attempt.start, Window(rank)
        for kind, *details in [*calls, ("close",)]:
            if kind == "record":
                window.samples += [Sample(rank, count + 1, *one) for one in details[0].samples()]
            elif kind == "phase":
                name, step, records = details
                phases[name, count if step is None else step] += [
                    Sample(rank, count, *one) for record in records for one in record.samples()
                ]
            elif kind == "step":
                count, window.steps = count + 1, window.steps + 1
                window.tokens += details[0]
            elif kind == "flush":
                flushes.add((rank, count))
            if kind in ("flush", "close") or (kind == "step" and count % attempt.every == 0):
                window.end = count
                windows.append(window)
                window = Window(rank)
    return windows, phases, flushes


def expected_rows(attempt, seen_steps, had_late_ranks):
    """`{step: (values, tokens)}` for training, and `{(phase, step): values}`.

    Timing decides one thing: whether a short window is a row of its own when every rank that did
    not cut it there was late, or stood still after a flush. `seen_steps` says how that went.
    """
    windows, phases, flushes = replay(attempt)
    last = {window.rank: window.end for window in windows}

    def passers(step, has_steps):
        cut = {w.rank for w in windows if w.end == step and bool(w.steps) == has_steps}
        return {rank for rank in last if last[rank] > step} - cut

    steps = []
    for step in sorted({window.end for window in windows if window.steps}):
        rested = {rank for rank, at in flushes if (steps or [0])[-1] <= at < step}
        may_be_a_row = had_late_ranks or passers(step, True) <= rested
        if not passers(step, True) or (may_be_a_row and step in seen_steps):
            steps.append(step)
    rows = {step: [] for step in steps}
    for window in windows:
        moves_on = not window.steps and passers(window.end, False)
        rows[min(step for step in steps if step >= window.end + bool(moves_on))].append(window)
    training = {
        step: (statistics([s for w in own for s in w.samples]), sum(w.tokens for w in own))
        for step, own in rows.items()
    }
    return training, {place: statistics(own, f"{place[0]}/") for place, own in phases.items()}


def uncovered_tokens(totals, start):
    """What steps after the last row count for: that row's amount per step."""
    (before, earlier), (last, total) = [(0, 0), *sorted(totals.items())][-2:]
    return round(Fraction(total - earlier, last - before) * (start - last))
