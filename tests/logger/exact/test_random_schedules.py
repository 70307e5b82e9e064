"""Seeded random jobs on three real ranks, against the one-process oracle in schedules.py.

For others, a hundred at a time: DISTLOG_SEEDS=100:200 pytest tests/logger/exact -k random
"""

import math
import os
import time
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist

import distlog
from distlog import sinks
from distlog.logger import dispatcher
from distlog.logger.send import mailbox
from distlog.logger.write import collator
from tests.logger.exact.schedules import (
    NAMES,
    OPS,
    RANKS,
    expected_rows,
    random_job,
    uncovered_tokens,
)
from tests.support.logs import quiet
from tests.support.ranks import Job

pytestmark = pytest.mark.ranks
SEEDS = range(*map(int, os.environ.get("DISTLOG_SEEDS", "0:30").split(":")))
PAUSE = 0.04


def record(log, key, values, weight, by):
    values, weight, by = (a if a is None else torch.from_numpy(a) for a in (values, weight, by))
    if key == "reward":
        log.distribution(key, values, mask=weight)
    else:
        names = NAMES if key in ("source", "load") else None
        log.scalar(key, values, weight=weight, op=OPS[key], by=by, names=names)


def run_attempt(rank, directory, attempt):
    memory = sinks.Memory()
    with quiet(directory, every=attempt.every, start_step=attempt.start, sinks=memory) as log:
        log.derive("val/perplexity", lambda row: math.exp(row["val/loss"]))
        log.text("started", "")
        if attempt.late_rank and rank == 0:  # its rows wait no longer, but close() still does
            log._runtime._background.dispatcher.role._collator._timeout = PAUSE
        calls = attempt.calls[rank]
        for place, (kind, *details) in enumerate(calls):
            if rank == attempt.late_rank and place in (0, len(calls) // 2):
                time.sleep(6 * PAUSE)
            if kind == "record":
                record(log, *details[0])
            elif kind == "step":
                log.step(tokens=torch.tensor([details[0]]) if place % 2 else details[0])
            elif kind == "flush":
                log.flush()
            elif kind == "pause":
                time.sleep(PAUSE * details[0])
            else:
                with log.phase(details[0], step=details[1]):
                    for one in details[2]:
                        record(log, *one)
    dist.barrier()
    return (distlog.read(directory), memory.records) if rank == 0 else None


def run_jobs(rank, root):
    # Quicker clocks, so that short pauses are enough to vary the order in which windows arrive.
    mailbox.TICK = dispatcher.TICK = PAUSE
    collator.QUIET = PAUSE
    return {
        seed: [run_attempt(rank, root / str(seed), attempt) for attempt in random_job(seed)]
        for seed in SEEDS
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with Job(RANKS, run_jobs, tmp_path_factory.mktemp("random")) as job:
        job.wait(timeout=120 + 5 * len(SEEDS))
        return job.results()[0]


def is_compared(key):
    return not {"time", "memory", "rate"} & set(key.split("/"))


def assert_same(found, expected, ignored=()):
    found, expected = (
        {place: value for place, value in values.items() if place[0] not in ignored}
        for values in (found, expected)
    )
    assert found.keys() == expected.keys()
    for (key, step), value in expected.items():
        if key.rpartition("/")[2] in ("p50", "p90", "p99"):
            value = pytest.approx(value, rel=0.01)
        elif key.endswith(("/mean", "/std")):
            value = pytest.approx(value, abs=1e-12)
        assert found[key, step] == value, (key, step)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_job_gives_what_one_process_would(results, seed):
    visible, totals, earlier_alerts = {}, {}, 0
    for attempt, (run, records) in zip(random_job(seed), results[seed], strict=True):
        kinds = [alert.kind for alert in run.alerts[earlier_alerts:]]
        start, earlier_alerts, is_late = attempt.start, len(run.alerts), "late" in kinds
        training, phases = expected_rows(attempt, run.series("total/tokens"), is_late)

        totals = {step: total for step, total in totals.items() if step <= start}
        has_gap = start > max(totals, default=0)
        total = totals[max(totals)] + uncovered_tokens(totals, start) if totals else 0
        if start and not totals:  # the nearest row is the next one, as it was first written
            total = run.series("total/tokens")[min(training)] - training[min(training)][1]
        own = {(key, step): v for (_, step), row in phases.items() for key, v in row.items()}
        for step, (values, tokens) in training.items():
            totals[step] = total = total + tokens
            own |= {(key, step): v for key, v in (values | {"total/tokens": total}).items()}

        visible = {place: v for place, v in visible.items() if place[1] <= start} | own
        keys = filter(is_compared, run.keys)
        on_disk = {(key, step): v for key in keys for step, v in run.series(key).items()}
        # Values that no step() came after stay at their count, if the wait for a rank ran out.
        was_late = any(alert.kind == "late" for alert in run.alerts)
        assert_same(on_disk, visible, ("note", "score") if was_late else ())

        latest, counted = {}, defaultdict(int)
        for one in records:
            if isinstance(one, sinks.Row):
                latest |= {(key, one.step): v for key, v in one.values.items() if is_compared(key)}
            elif isinstance(one, sinks.Histogram):
                counted[f"{one.key}/count", one.step] = sum(one.counts)
        if not is_late:  # sinks keep a row that went without a late rank
            assert_same(latest, own)
            assert counted == {place: v for place, v in own.items() if place[0].endswith("/count")}

        assert kinds.count("resume") == has_gap
        assert attempt.late_rank or not is_late
        assert set(kinds) <= {"resume", "late", "step_mismatch"}
