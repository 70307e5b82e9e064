"""The accelerator path, against a device whose work finishes late."""

import gc
import math
import threading
import types

import numpy as np
import pytest
import torch
from PIL import Image

import distlog
from distlog.job.threads import start_thread
from distlog.logger.ending.ending import Ending
from tests.support.fake_device import OWN_DEVICE, FakeDevice
from tests.support.logs import alerts, quiet, written
from tests.support.no_reads import ReadBackError, no_reads
from tests.support.ranks import until


def is_held_back(log, step):
    """Whether a later text has reached the disk, and this step's row has not."""
    log.text("after the row", "")
    until(lambda: distlog.read(log.directory).events)
    return not any(row.step == step for row in distlog.read(log.directory).rows)


def record_every_kind(log, device="cpu"):
    one, many = torch.ones((), device=device), torch.ones(2000, device=device)
    log.scalar("a", one, weight=one * 2)
    log.scalars({"b": one, "c": one.long(), "d": 1.0, "e": one * 3}, weight=4)
    for op in ("mean", "sum", "min", "max", "last"):
        log.scalar(f"few/{op}", many[:5], weight=many[:5] > 0, op=op)
        log.scalar(f"many/{op}", many, weight=many, op=op)
        log.scalar(f"whole/{op}", many.long(), weight=many > 0, op=op)
        log.scalar(f"by/{op}", many, weight=many > 0, op=op, by=many.long(), names=["a", "b"])
        log.scalar(f"names/{op}", many[:2], op=op, names=["a", "b"])


@pytest.mark.parametrize("read", [float, repr, torch.Tensor.tolist, lambda x: x[x > 0]])
def test_the_detector_sees_reads(read):
    with pytest.raises(ReadBackError), no_reads():
        read(torch.ones(1))


def test_recording_reads_nothing_back(tmp_path, fake_device):
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    with quiet(tmp_path, every=2) as log:
        with no_reads():
            for _ in log.iterate(range(4)):
                with log.timer("all"):
                    record_every_kind(log)
                    log.scalars(distlog.grad_stats(model))
                    log.distribution("few", torch.rand(9), mask=torch.rand(9) > 0.1)
                    log.distribution("many", torch.rand(140_000), mask=torch.rand(140_000) > 0.1)
                log.step(tokens=torch.ones((), dtype=torch.long))
            with log.phase("val"):
                record_every_kind(log)
                log.images("i", torch.rand(2, 3, 8, 8), mean=[0.5] * 3, std=[0.1, 0.2, 0.3])
                log.video("v", torch.rand(4, 3, 8, 8), format="gif")
                log.audio("s", torch.rand(100), sample_rate=8000)
                log.histogram("h", torch.rand(100))
        fake_device.stream.run()
    assert fake_device.waits == 0
    run = distlog.read(tmp_path)
    assert run.series("whole/sum") == {2: 4000, 4: 4000}
    assert {"val/i", "val/v", "val/s", "val/h", "val/many/max"} <= set(run.keys)


def test_values_with_no_data_can_be_recorded():
    """A meta tensor refuses every read, so this passes only if none is tried."""

    class AsLogger(distlog.StreamingMeans):
        scalars = distlog.StreamingMeans.update

        def scalar(self, key, value, **options):
            self.update({key: value}, **options)

    means = AsLogger()
    record_every_kind(means, "meta")
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        means.compute()


def test_a_window_is_read_only_once_it_has_arrived(tmp_path, fake_device):
    with quiet(tmp_path, every=50) as log:
        for _ in log.iterate(range(50)):
            record_every_kind(log)
            with log.timer("forward"):
                fake_device.stream.kernel(0.25)
            fake_device.stream.kernel(0.25)
            log.step(samples=torch.tensor(8))
        log.scalar("next", 1)
        assert is_held_back(log, 50)
        fake_device.stream.run()
        log.scalar("next", 1)  # any later call collects it
        assert until(lambda: written(tmp_path, "e")) == {50: 3}
    row = distlog.read(tmp_path).rows[0].values
    assert (row["time/forward"], row["time/step"], row["rate/samples"]) == (0.25, 0.5, 16)
    assert fake_device.waits == 0
    gc.collect()
    assert fake_device.threads == {threading.main_thread().name}


def test_phases_are_kept_out_of_device_step_time(tmp_path, fake_device):
    with quiet(tmp_path, every=2, peak_flops=100) as log:
        for _ in log.iterate(range(2)):
            fake_device.stream.kernel(1)
            log.step(flops=25)
            with log.phase("val"):
                fake_device.stream.kernel(7)
        fake_device.stream.run()
    run = distlog.read(tmp_path)
    assert (run.series("time/step"), run.series("rate/mfu")) == ({2: 1}, {2: 0.25})
    assert run.series("val/time/total") == {1: 7, 2: 7}


def test_a_side_stream_is_waited_for_by_no_other(tmp_path, fake_device):
    side = fake_device.side_stream()
    with quiet(tmp_path) as log:
        log.scalar("loss", torch.tensor(1.0))
        with side.entered():
            log.scalar("loss", torch.tensor(3.0))
        log.step()
        fake_device.stream.run()
        log.step()
        assert is_held_back(log, 1)  # the side stream's copy is missing
        side.run()
        fake_device.stream.run()
    assert written(tmp_path) == {1: 2}


def test_nothing_touches_the_device_during_graph_capture(tmp_path, fake_device):
    with quiet(tmp_path) as log:
        log.scalar("loss", torch.tensor(1.0))
        log.images("image", torch.ones(3, 8, 8))
        log.step()
        fake_device.capturing = True
        with log.timer("captured"):
            log.scalar("host", 1.0)
        with pytest.raises(RuntimeError, match="after each replay"):
            log.scalar("loss", torch.tensor(5.0))
        fake_device.capturing = False
        log.step()
        fake_device.stream.run()
    assert written(tmp_path) == {1: 1}
    assert "time/captured" not in distlog.read(tmp_path).keys


def test_images_are_limited_and_made_uint8_before_they_leave(tmp_path, fake_device):
    batch = torch.full((64, 3, 32, 32), 0.5)
    with quiet(tmp_path) as log:
        log.images("x", batch, limit=1)
        batch.zero_()
        assert fake_device.copied == [3 * 32 * 32 + 8]
        fake_device.stream.run()
    assert (np.array(Image.open(distlog.read(tmp_path).media("x")[0][0])) == 128).all()


def test_a_bad_weight_on_the_device_shows_as_nan(tmp_path, fake_device):
    with quiet(tmp_path) as log:
        log.scalar("few", torch.ones(2), weight=torch.tensor([2.0, -1]))
        log.scalar("many", torch.ones(2000), weight=torch.arange(2000) - 1)
        log.step()
        fake_device.stream.run()
    assert "'few' is nan, 'many' is nan" in alerts(tmp_path, "non_finite")[0].message


def test_close_keeps_its_deadline_when_the_device_never_finishes(tmp_path, fake_device, capsys):
    with quiet(tmp_path, timeout=0.6) as log:
        log.scalar("loss", torch.tensor(1.0))
        log.step()
    assert fake_device.waits == 0
    assert "from step 1 on that the device had not finished" in capsys.readouterr().err


@pytest.mark.parametrize("every", [50, 100])
def test_a_kernel_that_never_ends_costs_only_what_is_behind_it(tmp_path, fake_device, every):
    with quiet(tmp_path, every=every, timeout=2) as log:
        for step in range(1, 51):
            fake_device.stream.kernel(math.inf if step == 50 else 1)
            log.scalar("loss", torch.tensor(float(step)))
            log.scalar("n", torch.ones(2000, dtype=torch.long), op="sum")
            log.scalar("lr", step / 100, op="last")
            log.step(samples=2)
        fake_device.stream.run()
    row = distlog.read(tmp_path).rows[0].values
    assert (row["loss"], row["n"], row["lr"], row["total/samples"]) == (25, 98_000, 0.5, 100)
    assert row["rate/samples"] == 2  # over the steps that it finished
    [alert] = alerts(tmp_path)
    assert (alert.kind, alert.step) == ("device", 50)


def test_sigterm_behind_a_stuck_kernel_opens_no_other_context(tmp_path, fake_device):
    log = quiet(tmp_path, every=100)
    log.scalar("loss", torch.tensor(1.0))
    log.step()
    fake_device.stream.kernel(math.inf)
    log.scalar("loss", torch.tensor(5.0))
    fake_device.stream.run()
    start_thread("ending", log._runtime.end_by_signal, Ending.by_signal(15, 4)).join()
    log.close()
    assert (written(tmp_path), fake_device.contexts) == ({1: 1}, {OWN_DEVICE})
    assert "distlog-ending" in fake_device.threads
    start_thread("careless", fake_device.called).join()
    assert fake_device.contexts == {0, OWN_DEVICE}


def test_a_phase_and_a_flushed_window_are_written_with_no_further_call(tmp_path, fake_device):
    with quiet(tmp_path, every=10) as log:
        for _ in log.iterate(range(3)):
            fake_device.stream.kernel(1)
            log.scalar("loss", torch.tensor(2.0))
            log.step(tokens=torch.tensor(5))
        log.flush()
        with log.phase("val"):
            fake_device.stream.kernel(7)
            log.scalar("loss", torch.tensor(4.0))
        fake_device.stream.run()
        until(lambda: written(tmp_path) == {3: 2} and written(tmp_path, "val/loss") == {3: 4})
        assert (written(tmp_path, "total/tokens"), written(tmp_path, "time/step")) == ({3: 15}, {})
    run = distlog.read(tmp_path)  # the times have joined their rows
    assert [run.series(key) for key in ("time/step", "rate/tokens", "val/time/total")] == [
        {3: 1},
        {3: 5},
        {3: 7},
    ]
    assert (run.series("loss"), run.series("total/tokens"), run.alerts) == ({3: 2}, {3: 15}, [])
    gc.collect()
    assert fake_device.threads == {threading.main_thread().name}


def test_the_allocators_figures_reach_the_row(tmp_path, fake_device, monkeypatch):
    figures = {"num_alloc_retries": 3}
    figures |= {
        f"{n}_bytes": {"all": {"peak": mib << 20}} for n, mib in [("allocated", 5), ("reserved", 8)]
    }
    runtime = types.SimpleNamespace(memory_stats_as_nested_dict=lambda device: figures)
    monkeypatch.setattr(torch, "get_device_module", lambda device: runtime)
    monkeypatch.setattr(type(fake_device.stream), "device", torch.device("cuda", OWN_DEVICE))
    with quiet(tmp_path) as log:
        log.step()
        fake_device.stream.run()
    row = distlog.read(tmp_path).rows[0].values
    assert [row[f"memory/{key}"] for key in ("peak_mib", "reserved_mib", "alloc_retries")] == [
        5,
        8,
        3,
    ]


@pytest.mark.parametrize(
    "call",
    [
        lambda log: torch.vmap(lambda x: log.scalar("bad", x) or x)(torch.ones(2, 3)),
        lambda log: torch.vmap(lambda x: log.scalar("bad", x) or x)(torch.ones(2, 3000)),
        lambda log: torch.vmap(lambda x: log.scalars({"a": x, "b": x}) or x)(torch.ones(2)),
        lambda log: log.scalar("bad", torch.ones((), device="meta")),
        lambda log: log.scalars(dict.fromkeys("ab", torch.ones((), device="meta"))),
        lambda log: log.scalar("bad", torch.ones(2), weight=torch.ones(2, device="meta")),
        lambda log: log.scalar("bad", 1.0, weight=10**400),
        lambda log: log.scalars({"a": torch.ones(()), "b": torch.ones(())}, weight=10**400),
        lambda log: log.step(tokens=torch.ones((), device="meta")),
    ],
)
def test_a_value_that_could_not_be_read_later_raises_at_the_call(tmp_path, call):
    with quiet(tmp_path) as log:
        log.scalar("loss", torch.tensor(1.0))
        with pytest.raises((RuntimeError, ValueError)):
            call(log)
        log.step()
    run = distlog.read(tmp_path)
    assert (run.series("loss"), run.alerts, {"bad", "a", "b"} & set(run.keys)) == (
        {1: 1},
        [],
        set(),
    )


@pytest.mark.parametrize("calls", [1, 20])
def test_a_negative_weight_gives_nan_however_many_calls_are_folded(calls):
    means, weights = distlog.StreamingMeans(), torch.ones(100)
    weights[0] = -1
    with pytest.MonkeyPatch.context() as patch:  # so that folding sees its tensors as the host's
        FakeDevice(patch).allows_waits = True
        for _ in range(calls):
            means.update({"x": torch.ones(100)}, weight=weights)
    assert math.isnan(means.compute()["x"])
