"""A KeyboardInterrupt, or another thread's turn, between any two lines of a recording call."""

import itertools
import threading

import pytest
import torch

import distlog
from tests.support.interrupts import happens_at, interrupted_at
from tests.support.logs import quicken, quiet
from tests.support.ranks import on_ranks


def phase(log):
    with log.phase("val"):
        log.scalar("loss", 7.0)


def timer(log):
    with log.timer("forward"):
        pass


CALLS = {
    "scalar": lambda log: log.scalar("loss", 7.0, weight=3),
    "masked": lambda log: log.scalar("loss", torch.full((4,), 7.0), weight=torch.arange(4) > 0),
    "scalars": lambda log: log.scalars({"loss": 7.0, "other": torch.ones(2)[0]}, weight=3),
    "step": lambda log: log.step(tokens=5),
    "closing step": lambda log: log.step(to=log.global_step + 9, tokens=5),
    "flush": lambda log: log.flush(),
    "point": lambda log: log.scalar("point", 7.0, step=3),
    "phase": phase,
    "timer": timer,
}


@pytest.mark.parametrize("name", CALLS)
def test_the_script_goes_on_and_every_other_value_is_kept(tmp_path, name):
    with quiet(tmp_path, every=10) as log:
        for line in itertools.count():
            log.scalar("loss", 1.0)
            log.scalar("calls", 1, op="sum")
            log.step(tokens=5)
            log.scalar("calls", 1, op="sum")
            was_interrupted = interrupted_at(line, CALLS[name], log)
            assert log.current_phase is None, line
            log.scalar("calls", 1, op="sum")
            log.step(to=20 * line + 20, tokens=5)
            if not was_interrupted:
                break
    run = distlog.read(tmp_path)
    assert line > 10 and {alert.kind for alert in run.alerts} <= {"spike"}
    assert sum(run.series("calls").values()) == 3 * (line + 1)
    losses = list(run.series("loss").values())
    assert len(losses) == line + 1 and set(losses) <= {1.0, 5.5}  # 5.5 if the call was kept


@pytest.mark.parametrize("name", ["scalar", "closing step", "flush", "phase"])
def test_the_script_ends_and_the_open_window_is_kept(tmp_path, name):
    for line in itertools.count(0, 3):
        with quiet(tmp_path / str(line), every=10, signals=False) as log:
            log.scalar("kept", 1.0)
            log.step()
            was_interrupted = interrupted_at(line, CALLS[name], log)
        run = distlog.read(tmp_path / str(line))
        assert (list(run.series("kept").values()), run.alerts) == ([1.0], []), line
        if not was_interrupted:
            break


def switch_threads(rank, root):
    """At each line the dispatcher has its turn, and another thread records and saves."""
    quicken(0.001)
    found = {}
    for name, call in CALLS.items():
        with quiet(root / name, every=10, watch=None) as log:
            others = []

            def other_thread(log=log):
                log.scalar("others", 1, op="sum", step=0)
                with log.timer("other"):
                    log.state_dict()

            def switch(others=others):
                others.append(threading.Thread(target=other_thread))
                others[-1].start()
                others[-1].join(0.004)  # it waits longer where the call holds the lock

            for line in itertools.count():
                log.scalar("calls", 1, op="sum")
                log.step(tokens=1)
                log.scalar("calls", 1, op="sum")
                has_switched = happens_at(line, switch, call, log)
                others[-1].join()
                log.step(to=20 * line + 20, tokens=1)
                if not has_switched:
                    break
            log.state_dict()
            found[name] = line, distlog.read(root / name)  # before close(), so rows do go on
    return found


@pytest.mark.ranks
def test_another_thread_may_run_between_any_two_lines(tmp_path):
    for name, (lines, run) in on_ranks(1, switch_threads, tmp_path)[0].items():
        assert lines > 10 and run.alerts == [], name
        others = run.series("others")[0] + run.series("val/others").get(0, 0)
        assert (sum(run.series("calls").values()), others) == (2 * lines + 2, lines), name
        tokens = (lines + 1) * (7 if "step" in name else 2)
        assert run.series("total/tokens")[20 * lines + 20] == tokens, name
