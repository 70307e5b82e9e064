"""KeyboardInterrupt at every line of every recording call costs at most that call."""

import itertools
import sys
from pathlib import Path

import pytest
import torch

import distlog
from tests.support.logs import quiet

PACKAGE = str(Path(distlog.__file__).parent)


def interrupted_at(line, call, *args):
    """False if the call has fewer lines."""
    lines = itertools.count()

    def trace(frame, event, arg):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE) or code.co_name == "__del__":
            return None  # Python drops whatever a finalizer raises
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call(*args)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert next(lines) <= line, "the interrupt was swallowed"
    return False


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
            was_interrupted = interrupted_at(line, CALLS[name], log)
            assert log.current_phase is None, line
            log.scalar("calls", 1, op="sum")
            log.step(to=20 * line + 20, tokens=5)
            if not was_interrupted:
                break
    run = distlog.read(tmp_path)
    assert line > 10 and {alert.kind for alert in run.alerts} <= {"spike"}
    assert sum(run.series("calls").values()) == 2 * (line + 1)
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
