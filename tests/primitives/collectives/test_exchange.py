import pytest
import torch
import torch.distributed as dist

from distlog.primitives.collectives import exchange
from tests.support.ranks import on_ranks


def count_tensors_that_gloo_still_holds(rank):
    exchange._DESTROYS_UNDER_GIL = True
    held = 0
    for _ in range(200):
        tensor = torch.ones(2)
        exchange.run(dist.all_reduce, tensor)
        held += tensor._use_count() > 1
    return held


@pytest.mark.ranks
def test_gloo_has_let_go_of_a_tensor_when_the_call_returns():
    """On an older torch, its thread would otherwise deadlock with `destroy_process_group()`."""
    assert on_ranks(2, count_tensors_that_gloo_still_holds) == [0, 0]
