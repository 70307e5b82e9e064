"""Random training jobs as plain data, and the rows that the manual promises for them.

Nothing here uses distlog. A job is a list of attempts, and an attempt has a list of calls for each
rank. Values are multiples of 1/8, so that sums are exact in any order.
"""

import dataclasses
import math
import random
from collections import defaultdict
from typing import NamedTuple

import numpy as np

RANKS, NAMES = 3, ["web", "code", "books"]
OPS = {"loss": "mean", "acc": "mean", "n": "sum", "low": "min", "high": "max", "lr": "last"}
OPS |= {"source": "mean", "load": "sum", "reward": "distribution"}
BASE = 1000  # each step gives BASE**rank samples, so a total says how far each rank had got


def op_of(key):
    return OPS[key.split("/")[0].split("@")[0]]


class Record(NamedTuple):
    key: str
    values: np.ndarray
    weight: object = None
    by: object = None

    @property
    def names(self):
        return NAMES if self.key.startswith(("source", "load")) else None

    def samples(self):
        """(key, value, weight) for each sample that counts, in order."""
        shape = self.values.shape
        weights = np.broadcast_to(1 if self.weight is None else self.weight, shape)
        places = np.arange(len(NAMES)) if self.key.startswith("load") else self.by
        places = np.broadcast_to(0 if places is None else places, shape)
        for value, weight, place in zip(
            *(array.ravel().tolist() for array in (self.values, weights, places)), strict=True
        ):
            if weight and place >= 0:
                yield self.key + (f"/{NAMES[place]}" if self.names else ""), value, +weight


@dataclasses.dataclass
class Attempt:
    start: int
    every: list  # for each rank
    calls: list  # for each rank
    ends: list
    checkpoints: list  # the counts at which some rank saves
    late_rank: int | None = None


def random_record(chance, kind, suffix=""):
    numbers = np.random.default_rng(chance.getrandbits(32))
    is_one = kind not in ("source", "load", "reward") and chance.random() < 0.5
    shape = () if is_one else (chance.choice([1, 2, 4, 4, 4, 400]), len(NAMES))
    values = np.asarray(numbers.integers(8, 40, shape))
    values = values if kind in ("n", "load") else np.asarray(values / 8)
    axes = tuple(chance.choice([1, size]) for size in shape)
    weight = chance.choice([None, np.asarray(numbers.integers(0, 4, axes))])
    if weight is not None and (kind == "reward" or chance.random() < 0.5):
        weight = np.asarray(weight > 0)
    by = (
        numbers.integers(-1, len(NAMES), chance.choice([shape, axes])) if kind == "source" else None
    )
    return Record(kind + suffix, values, weight, by)


def random_job(seed):
    """Its ranks run freely, end unevenly and may be late. It resumes from its checkpoints."""
    chance, job, start = random.Random(seed), [], 0
    for _ in range(chance.choice([1, 1, 2, 3])):
        counts = range(start + 1, start + chance.randint(1, 14) + 1)
        is_uneven = chance.random() < 0.4
        ends = [chance.choice(counts) if is_uneven else counts[-1] for _ in range(RANKS)]
        job.append(attempt := random_attempt(chance, start, ends, in_step=False))
        attempt.late_rank = chance.choice([1, 2]) if chance.random() < 0.15 else None
        if not attempt.checkpoints or attempt.late_rank or len(set(ends)) > 1:
            break
        start = chance.choice(attempt.checkpoints)
    return job


def random_attempt(chance, start, ends, *, in_step):
    """With `in_step`, ranks meet at every step, as under DDP."""
    every = [chance.choice([1, 2, 3, 5, 50])] * RANKS
    if chance.random() < 0.2:
        every[chance.randrange(RANKS)] = chance.choice([4, 7])
    dense = [chance.sample(list(OPS), chance.randint(1, 4)) for _ in range(RANKS)]
    if len(set(ends)) > 1:  # or a key might come from one count only, and stand there
        dense = [dense[0]] * RANKS
    attempt = Attempt(start, every, [[] for _ in range(RANKS)], ends, [])
    uses_fabric, point_steps = chance.random() < 0.3, chance.sample(range(60), 60)

    def some_ranks(probability):
        if chance.random() >= probability:
            return []
        return chance.choice([range(RANKS), chance.sample(range(RANKS), chance.randint(1, 2))])

    def records(suffix=""):
        return [random_record(chance, chance.choice(list(OPS)), suffix) for _ in range(3)]

    for count in range(start + 1, max(ends) + 1):
        scoring, pointing, pinning = some_ranks(0.3), some_ranks(0.2), some_ranks(0.05)
        validating, saving = some_ranks(0.25), some_ranks(0.25)
        saving = [] if uses_fabric and count == start + 1 else saving
        flushing = some_ranks(0.2) if not in_step else some_ranks(0.2) and range(RANKS)
        if count == start + 1 and not in_step:
            # Cut there on some ranks only, a key that they alone give would stand at its count.
            saving, flushing = (some if len(some) == RANKS else [] for some in (saving, flushing))
        score, at = chance.choice(["acc", "n", "high", "reward"]), point_steps.pop()
        if any(count <= ends[rank] for rank in saving):
            attempt.checkpoints.append(count)
        for rank, calls in enumerate(attempt.calls):
            if count > ends[rank]:
                continue
            for kind in dense[rank] + chance.sample(dense[rank], 1):
                calls.append(("record", random_record(chance, kind)))
            for _ in range(chance.randint(1, 2) * uses_fabric):
                calls.append(("fabric", count, {"acc@fabric": chance.randint(8, 40) / 8}))
            calls += [("pause", chance.random())] * (chance.random() < 0.2) + [("meet",)] * in_step
            calls.append(("step", chance.choice([chance.randint(0, 99), 2**53 + 1])))
            if count == start + 2 and len(set(ends)) == 1 and not in_step:
                calls.append(("meet",))  # or a later checkpoint might cut a slow rank there, too
            if rank in scoring:
                calls.append(("score", random_record(chance, score, f"@{count}")))
            if rank in pointing:
                calls += [("point", at, record) for record in records(f"@point{count}")]
            if rank in pinning:
                calls.append(("phase", f"old{count}", at, records()))
            for _ in range(chance.randint(1, 3) * (rank in validating)):
                calls += [("phase", "val", None, records()), ("pause", chance.random() / 2)]
            calls += [("meet",)] * in_step + [("flush",)] * (rank in flushing)
            calls += [("save",)] * (rank in saving) + [("next", count)]
    return attempt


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
        values, op = [sample.value for sample in own], op_of(key)
        if op == "distribution":
            figures = {"count": len, "mean": np.mean, "std": np.std, "min": min, "max": max}
            row |= {f"{key}/{name}": figure(values) for name, figure in figures.items()}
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


class Replay:
    """Every sample of an attempt, by where it belongs."""

    def __init__(self, attempt):
        self.attempt = attempt
        self.training = []
        self.tokens = {}  # by rank and step
        self.scores = defaultdict(list)  # by count
        self.points = defaultdict(list)  # by prefix, step, and the count at which it was logged
        for rank, calls in enumerate(attempt.calls):
            count = attempt.start
            for kind, *details in calls:
                count += kind == "step"
                self._note(rank, count, kind, details)

    def _note(self, rank, count, kind, details):
        def samples(records, step=count):
            return [Sample(rank, step, *one) for record in records for one in record.samples()]

        if kind == "record":
            self.training += samples(details, count + 1)
        elif kind == "step":
            self.tokens[rank, count] = details[0]
        elif kind == "score":
            self.scores[count] += samples(details)
        elif kind == "point":
            self.points["", details[0], count] += samples(details[1:])
        elif kind == "fabric":
            step, values = details
            self.points["", step, step] += [Sample(rank, step, *pair, 1) for pair in values.items()]
        elif kind == "phase":
            name, step, records = details
            self.points[f"{name}/", count if step is None else step, count] += samples(records)

    def totals(self, reached):
        """What the ranks have given `step()` once each has reached its count."""
        given = [(r, tokens) for (r, step), tokens in self.tokens.items() if step <= reached[r]]
        return {"samples": sum(BASE**r for r, _ in given), "tokens": sum(t for _, t in given)}

    def reached(self, samples):
        """Each rank's count, from the attempt's total of samples."""
        return [self.attempt.start + samples // BASE**rank % BASE for rank in range(RANKS)]

    def expected(self, rows, base):
        """`{(key, step): (value, count)}`. `rows` has each rank's count at each row's step."""
        found, before = {}, [self.attempt.start] * RANKS
        for step, reached in sorted(rows.items()):
            own = [s for s in self.training if before[s.rank] < s.step <= reached[s.rank]]
            totals = {f"total/{u}": base.get(u, 0) + n for u, n in self.totals(reached).items()}
            found |= {(key, step): (v, step) for key, v in (statistics(own) | totals).items()}
            before = reached
        for (prefix, step, count), own in self.points.items():
            values = statistics(own, prefix)
            found |= {(key, step): (value, min(step, count)) for key, value in values.items()}
        return found

    def places_of_score(self, count, rows):
        """At its count. But it may stay with the next row, as its last step or a rank's last."""
        following = min((step for step in rows if step > count), default=count)
        may_stay = following == count + 1 or not {count, count + 1}.isdisjoint(self.attempt.ends)
        return {count, following} if may_stay else {count}
