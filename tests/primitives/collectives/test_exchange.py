from types import SimpleNamespace

import torch

from distlog.primitives.collectives import exchange


def test_an_older_torch_keeps_tensors_until_the_backend_lets_go(monkeypatch):
    held = []
    # The first pause stands for the moment at which gloo's thread drops its work.
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda seconds: held.clear())
    monkeypatch.setattr(exchange, "time", clock)
    monkeypatch.setattr(exchange, "_DESTROYS_UNDER_GIL", True)
    exchange.run(lambda tensor: held.append(tensor[:1]), torch.ones(2))
    assert held == []
