"""What `streams` asks of `torch.cuda`, against a mock of it. The fake device replaces both."""

import contextlib
import types

import pytest
import torch

from distlog.job.device import streams
from distlog.job.device.clock import mark

CARD = torch.device("cuda", 1)


@pytest.fixture
def cuda(monkeypatch):
    state = types.SimpleNamespace(handle=0, capturing=False, records=[])

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            state.records.append((self, stream))

    @contextlib.contextmanager
    def stream(native):
        before, state.handle = state.handle, native[1]
        yield
        state.handle = before

    monkeypatch.setattr(streams, "_known", {})
    monkeypatch.setattr(streams, "cuda_stream_handle", lambda index: state.handle)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: CARD.index)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: (device, state.handle))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "stream", stream)
    return state


def test_each_stream_of_each_card_is_one_object(cuda):
    default = streams.current(CARD)
    assert default is streams.current(CARD) is streams.current(torch.device("cuda"))
    assert default.device == CARD and streams.current(torch.device("cuda", 0)) is not default
    cuda.handle = 7
    assert streams.current(CARD) is not default
    with default.entered():
        assert streams.current(CARD) is default
    assert cuda.handle == 7


def test_a_capture_is_seen_and_records_no_event(cuda):
    cuda.handle = 7
    assert not streams.is_capturing(CARD)
    cuda.capturing = True
    assert streams.is_capturing(CARD)
    assert (mark(CARD).event, cuda.records) == (None, [])


def test_a_replaced_mark_gives_up_its_event_only_on_its_own_card(cuda):
    first = mark(CARD)
    assert mark(CARD, first).event is first.event
    assert mark(torch.device("cuda", 0), first).event is not first.event
    assert [stream[0].index for _, stream in cuda.records] == [1, 1, 0]
