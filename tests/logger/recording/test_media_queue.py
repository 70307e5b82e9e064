import itertools
import sys
import threading
import time

import pytest
import torch

import distlog
from distlog.logger.record import media_queue
from distlog.logger.record.intake import Intake
from distlog.media import pictures
from distlog.media.draft import Encoded, Files
from tests.support.logs import alerts, quiet, train, written
from tests.support.pictures import pixels


def test_media_is_snapshotted_at_the_call(tmp_path):
    batch = torch.zeros(3, 8, 8, dtype=torch.uint8)
    with quiet(tmp_path) as log:
        for fill in (1, 2, 3):
            with torch.inference_mode(fill == 1):
                log.images("x", batch.fill_(fill))
    assert [pixels(path).max() for path in distlog.read(tmp_path).media("x")[0]] == [1, 2, 3]


def test_a_full_queue_waits_and_then_drops_with_an_alert(tmp_path, monkeypatch):
    gate, encode = threading.Event(), pictures.encode_png
    monkeypatch.setattr(pictures, "encode_png", lambda picture: gate.wait() and encode(picture))
    monkeypatch.setattr(media_queue, "MOST_WAITING", 120_000)
    batch = torch.ones(3, 64, 64)  # 49,152 bytes
    with quiet(tmp_path, timeout=2) as log:
        for step in range(3):
            log.images("x", batch, step=step)
        gate.set()
        for step in range(3, 9):
            log.images("x", batch, step=step)
    assert list(distlog.read(tmp_path).media("x")) == [0, 1, 3, 4, 5, 6, 7, 8]
    assert "dropped 'x'" in alerts(tmp_path, "media")[0].message


def test_an_encoder_that_fails_gives_one_alert(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "encode_png", lambda picture: 1 / 0)
    with quiet(tmp_path) as log:
        for _ in range(2):
            log.images("x", torch.ones(3, 8, 8))
            train(log, 1)
    assert [alert.message[:39] for alert in alerts(tmp_path)] == [
        "could not encode 'x': ZeroDivisionError"
    ]
    assert len(written(tmp_path)) == 2


def test_guesses_and_clamping_warn_once(tmp_path):
    memory = distlog.sinks.Memory()
    with quiet(tmp_path, sinks=memory) as log:
        for _ in range(3):
            log.images("range", torch.full((3, 8, 8), -1.0))
            log.images("layout", torch.ones(2, 3, 8, 3))
            log.images("fine", torch.full((3, 8, 8), 1.2))
    texts = sorted(r.text for r in memory.records if isinstance(r, distlog.sinks.Message))
    assert len(texts) == 2
    assert "fits 'b c h w' or 'b h w c'; took 'b c h w'" in texts[0]
    assert "'range': values lie far outside" in texts[1]


def test_a_batch_too_large_to_queue_as_floats_is_converted_at_the_call(tmp_path, monkeypatch):
    monkeypatch.setattr(media_queue, "MOST_WAITING", 20_000)
    monkeypatch.setattr(media_queue, "_MOST_SPARE", 1000)
    with quiet(tmp_path) as log:
        log.images("x", torch.full((3, 64, 64), 0.5))
    assert (pixels(distlog.read(tmp_path).media("x")[0][0]) == 128).all()


def interrupted_at(point, call):
    """Raises KeyboardInterrupt at the `point`th line that the queue runs, and says if it did."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if frame.f_code.co_filename != media_queue.__file__:
            return None
        if event == "line" and next(lines) == point:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def drain(queue):
    assert queue.collect() == 0
    deadline = time.monotonic() + 60
    while queue.is_encoding():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("on_device", [False, True])
def test_an_interrupt_at_any_line_loses_at_most_its_own_item(on_device, request, monkeypatch):
    finish = request.getfixturevalue("fake_device").stream.run if on_device else lambda: None
    look = pictures.Look(*[None] * len(pictures.Look._fields))
    small, large = torch.ones(3, 80, 80), torch.ones(3, 240, 80)
    # The last item fits only if no room was lost, and then only once the others are done.
    monkeypatch.setattr(media_queue, "MOST_WAITING", large.nbytes // (4 if on_device else 1) + 1024)

    def survives(point):
        delivered = []
        queue = media_queue.MediaQueue(Intake(lambda: 0), 60, delivered.append)

        def submit(key, image):
            queue.submit(0, key, pictures.images_draft(key, [image], look))

        if on_device:  # on the host, the interrupted call is the one that starts the thread
            submit("before", small)
        finish()
        was_hit = interrupted_at(point, lambda: (submit("hit", small), finish(), queue.collect()))
        finish()
        submit("after", large)
        finish()
        drain(queue)
        queue.close()
        keys = [item.key for item in delivered]
        assert keys in ([*["before"] * on_device, *hit, "after"] for hit in ([], ["hit"])), point
        return was_hit

    assert len(list(itertools.takewhile(survives, itertools.count()))) > 50
    assert torch.is_grad_enabled() and sys.exception() is None


def test_accept_never_waits_for_room(monkeypatch):
    monkeypatch.setattr(media_queue, "MOST_WAITING", 5000)
    gate, delivered, intake = threading.Event(), [], Intake(lambda: 0)
    queue = media_queue.MediaQueue(intake, 1e6, lambda item: gate.wait() and delivered.append(item))
    items = [Files(step, "x", Encoded("image", {"png": bytes(1000)})) for step in range(3)]
    for item in items:
        queue.accept(item)
    gate.set()
    drain(queue)
    queue.close()
    assert (delivered, intake.dropped) == (items[:2], 1)


def test_host_data_may_be_logged_during_graph_capture(tmp_path, fake_device, monkeypatch):
    with quiet(tmp_path) as log:
        log.images("device", torch.ones(3, 8, 8))
        with monkeypatch.context() as patch:
            patch.setattr(media_queue.streams, "of", lambda tensor: None)
            patch.setattr(fake_device, "capturing", True)
            log.images("host", torch.ones(3, 8, 8))
        fake_device.stream.run()
    assert set(distlog.read(tmp_path).keys) == {"device", "host"}
