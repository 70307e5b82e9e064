"""Counting steps, and timing them."""

import itertools
import threading

import pytest
import torch

import distlog
from tests.support.fake_device import FakeDevice
from tests.support.logs import quiet, written


@pytest.mark.parametrize("every", [0, 7, 40, distlog.Every(20, warmup=True)])
def test_rows_match_those_of_steps_that_are_each_given_their_count(tmp_path, every):
    for name in ("plain", "counted"):
        with quiet(tmp_path / name, every=every) as log:
            for step in range(1, 101):
                log.scalar("loss", float(step % 13))
                tokens = torch.tensor(step) if step % 11 == 0 else step
                log.step(to=step if name == "counted" else None, samples=2**55, tokens=tokens)
                if step == 33:
                    log.flush()
    for key in ("loss", "loss_max_step", "total/samples", "total/tokens"):
        assert written(tmp_path / "plain", key) == written(tmp_path / "counted", key)
    assert written(tmp_path / "plain", "total/tokens")[100] == 5050


def test_no_time_is_lost_while_other_threads_time_and_windows_close(tmp_path, monkeypatch):
    own = threading.local()  # each thread's clock advances by one second at each reading
    monkeypatch.setattr(
        "time.perf_counter", lambda: next(vars(own).setdefault("t", itertools.count(0.0)))
    )

    def work():
        for _ in range(3000):
            with log.timer("work"):
                pass

    with quiet(tmp_path, every=2) as log:
        log.step(), log.step()
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(198):
            log.step()
        for thread in threads:
            thread.join()
        log.step(), log.step()
    assert 2 * sum(written(tmp_path, "time/work").values()) == 9000


def test_a_timer_that_a_crash_cut_short_is_left_out(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    with pytest.raises(ConnectionError), quiet(tmp_path, every=10) as log:
        for step in range(4):
            with log.timer("backward"):
                now[0] += 600 if step == 3 else 2
                if step == 3:
                    raise ConnectionError
            log.step()
    assert written(tmp_path, "time/backward") == {3: 2}


def test_an_accelerator_that_is_first_used_after_a_resume_is_timed(tmp_path, monkeypatch):
    with quiet(tmp_path, every=10) as log:
        log.step(to=11)
        device = FakeDevice(monkeypatch)
        log.step()
        for _ in range(8):
            with log.timer("forward"):
                device.stream.kernel(9)
            log.step()
        device.stream.run()
    assert written(tmp_path, "time/forward") == {20: pytest.approx(8 * 9 / 9)}  # nine timed steps
