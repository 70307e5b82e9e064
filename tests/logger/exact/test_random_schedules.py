"""Seeded random jobs on three real ranks, against the one-process oracle in schedules.py.

For others, a hundred at a time: DISTLOG_SEEDS=100:200 pytest tests/logger/exact -k random
"""

import json
import math
import os
import random
import time

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog import sinks
from distlog.logger.state import unpack_state
from tests.logger.exact.schedules import (
    BASE,
    RANKS,
    Replay,
    op_of,
    random_attempt,
    random_job,
    statistics,
)
from tests.support.logs import quicken, quiet, with_row_timeout
from tests.support.ranks import Job, until

pytestmark = pytest.mark.ranks
SEEDS = range(*map(int, os.environ.get("DISTLOG_SEEDS", "0:30").split(":")))
KILLED_SEEDS = SEEDS[::8]
PAUSE = 0.04


def record(log, one, step=None):
    values, weight, by = (a if a is None else torch.from_numpy(a) for a in one[1:])
    if op_of(one.key) == "distribution":
        log.distribution(one.key, values, mask=weight, step=step)
    else:
        options = {"weight": weight, "op": op_of(one.key), "by": by, "names": one.names}
        log.scalar(one.key, values, step=step, **options)


def play(log, rank, calls, on_save):
    fabric = distlog.FabricLogger(log)
    log.derive("val/perplexity", lambda row: math.exp(row["val/loss"]))
    for place, (kind, *details) in enumerate(calls):
        if kind in ("record", "score"):
            record(log, details[0])
        elif kind == "point":
            record(log, details[1], details[0])
        elif kind == "fabric":
            fabric.log_metrics(details[1], details[0])
        elif kind == "step":
            tokens = torch.tensor([details[0]]) if place % 2 else details[0]
            log.step(samples=BASE**rank, tokens=tokens)
        elif kind == "phase":
            with log.phase(details[0], step=details[1]):
                for one in details[2]:
                    record(log, one)
        elif kind == "flush":
            log.flush()
        elif kind == "save":
            on_save(log.state_dict())
        elif kind == "meet":
            dist.barrier()
        elif kind == "pause":
            time.sleep(PAUSE * details[0])


def run_job(rank, directory, job):
    states, results = {}, []
    for attempt in job:
        memory, saved = sinks.Memory(), []
        with quiet(directory, every=attempt.every[rank], sinks=memory) as log:
            log.load_state_dict(
                states[attempt.start] if attempt.start else {"format": 1, "step": 0}
            )
            if attempt.late_rank:
                with_row_timeout(log, PAUSE)
            log.text("started", "")
            calls, half = attempt.calls[rank], len(attempt.calls[rank]) // 2
            pause = [("pause", 6)] * (rank == attempt.late_rank)
            play(log, rank, pause + calls[:half] + pause + calls[half:], saved.append)
            if len(set(attempt.ends)) == 1:
                dist.barrier()  # a rank that has closed can no longer cut its window
        everyones = [None] * RANKS
        dist.all_gather_object(everyones, saved)
        saved = [state for own in everyones for state in own]
        states = {state["step"]: state for state in saved}
        results.append((distlog.read(directory), memory.records, saved) if rank == 0 else None)
        dist.barrier()
    return results


def run_jobs(rank, root):
    quicken(PAUSE)
    return {seed: run_job(rank, root / str(seed), random_job(seed)) for seed in SEEDS}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with Job(RANKS, run_jobs, tmp_path_factory.mktemp("random")) as job:
        job.wait(timeout=120 + 5 * len(SEEDS))
        return job.results()[0]


def is_compared(key):
    """Quantiles have tests of their own, and times are not for an oracle to say."""
    return not {"time", "memory", "rate", "p50", "p90", "p99"} & set(key.split("/"))


def values_in(run):
    return {
        (k, step): v for k in filter(is_compared, run.keys) for step, v in run.series(k).items()
    }


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for (key, step), (value, _) in expected.items():
        is_rounded = key.endswith(("/mean", "/std"))
        assert found[key, step] == (pytest.approx(value, abs=1e-9) if is_rounded else value), (
            key,
            step,
        )


def expected_of(replay, rows, base, found):
    """With each score at the one of its allowed steps at which it was found."""
    expected = replay.expected(rows, base)
    for count, samples in replay.scores.items():
        for key, value in statistics(samples).items():
            places = replay.places_of_score(count, rows)
            step = min((place for place in places if (key, place) in found), default=count)
            expected[key, step] = value, step
    return expected


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_job_gives_what_one_process_would(results, seed):
    visible, totals_at, earlier_alerts = {}, {0: {}}, 0
    for attempt, (run, records, states) in zip(random_job(seed), results[seed], strict=True):
        replay, start, base = Replay(attempt), attempt.start, totals_at[attempt.start]
        kinds = [alert.kind for alert in run.alerts[earlier_alerts:]]
        earlier_alerts, had_row = len(run.alerts), ("total/samples", start) in visible
        in_sinks = {
            (key, row.step): value
            for row in records
            if isinstance(row, sinks.Row)
            for key, value in row.values.items()
            if is_compared(key)
        }

        # Timing decides which flushes and checkpoints make a row, when ranks run freely.
        samples = {s: n for s, n in run.series("total/samples").items() if s > start}
        rows = {s: replay.reached(n - base.get("samples", 0)) for s, n in samples.items()}
        scheduled = [s for s in range(start + 1, max(attempt.ends)) if s % attempt.every[0] == 0]
        for step in [*scheduled, max(attempt.ends)]:
            assert rows[step] == [min(step, end) for end in attempt.ends]
        own = expected_of(replay, rows, base, in_sinks)
        assert_same(in_sinks, own)
        visible = {place: pair for place, pair in visible.items() if pair[1] <= start} | own
        assert_same(values_in(run), visible)
        assert not any(row.missing for row in run.rows)

        for step, totals in map(unpack_state, states):
            given = replay.totals([step] * RANKS)
            totals_at[step] = {unit: base.get(unit, 0) + amount for unit, amount in given.items()}
            assert totals.is_exact or "late" in kinds or len(set(attempt.ends)) > 1
            assert totals.amounts == totals_at[step] or not totals.is_exact
        assert kinds.count("resume") == (start > 0 and not had_row)
        assert attempt.late_rank or "late" not in kinds
        assert len(set(attempt.every)) == 1 or "step_mismatch" in kinds
        assert set(kinds) <= {"resume", "late", "step_mismatch", "spike"}


def job_in_step(seed):
    return random_attempt(random.Random(seed), 0, [24] * RANKS, in_step=True)


def train_from_checkpoint(rank, folder, seed, pause):
    quicken(PAUSE)
    attempt, path = job_in_step(seed), folder / "checkpoint"
    state = json.loads(path.read_text()) if path.exists() else {"format": 1, "step": 0}
    dist.barrier()

    def save(state):
        (folder / f"new{rank}").write_text(json.dumps(state))
        (folder / f"new{rank}").replace(path)

    calls = attempt.calls[rank]
    done = [place for place, call in enumerate(calls) if call[0] == "next"]
    with quiet(folder / "run", every=attempt.every[rank]) as log:
        log.load_state_dict(state)
        (folder / "started").touch()
        play(log, rank, calls[done[state["step"] - 1] if state["step"] else 0 :], save)
        time.sleep(pause)


@pytest.mark.parametrize("seed", KILLED_SEEDS)
def test_a_job_that_is_killed_at_any_moment_resumes_as_if_it_had_run_through(tmp_path, seed):
    chance, attempt = random.Random(seed), job_in_step(seed)
    for _ in range(2):
        with Job(RANKS, train_from_checkpoint, tmp_path, seed, 100):
            until((tmp_path / "started").exists)
            time.sleep(0.8 * chance.random())
        (tmp_path / "started").unlink()
    with Job(RANKS, train_from_checkpoint, tmp_path, seed, 0) as job:
        job.results()
    run = distlog.read(tmp_path / "run")
    found, steps = values_in(run), set(run.series("total/samples"))
    assert steps >= {*attempt.checkpoints, *range(attempt.every[0], 25, attempt.every[0]), 24}
    rows = {step: [step] * RANKS for step in steps}
    assert_same(found, expected_of(Replay(attempt), rows, {}, found))
    assert {alert.kind for alert in run.alerts} <= {"step_mismatch", "spike", "lost"}
