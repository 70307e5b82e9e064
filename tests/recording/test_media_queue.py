import threading

import torch

import distlog
from distlog.media import pictures
from distlog.recording import media_queue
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
