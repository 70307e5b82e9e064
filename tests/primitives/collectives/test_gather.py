import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import BatchSampler, DistributedSampler

from distlog import gather
from distlog.primitives.collectives import exchange
from distlog.primitives.collectives import gather as gathering
from tests.support.ranks import on_ranks

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float32]
DTYPES += [torch.float64, torch.complex128]


@dataclasses.dataclass(frozen=True)
class Output:
    logits: torch.Tensor
    attention: object = None


def same(got, expected):
    assert type(got) is type(expected)
    assert_close(got, expected, rtol=0, atol=0)


def random_tree(rng, size, dim, depth=0):
    """Each rank's tree, and what gathering them must give."""
    if depth < 3 and rng.random() < 0.6:
        children = [random_tree(rng, size, dim, depth + 1) for _ in range(rng.randint(1, 3))]
        kind = rng.choice([list, tuple, dict])

        def build(items):
            if kind is not dict:
                return kind(items)
            return dict(rng.sample(list(enumerate(items)), len(items)))  # in another key order

        shares = [build([child[0][rank] for child in children]) for rank in range(size)]
        return shares, build([child[1] for child in children])
    shape = [rng.choice([0, 1, 1, 2, 3, 3, 5]) for _ in range(rng.randint(3, 4))]
    dtype, is_even, shares = rng.choice(DTYPES), rng.random() < 0.4, []
    for _ in range(size):
        shape[dim] = shape[dim] if is_even else rng.randint(0, 3)
        share = (torch.randn(shape[::-1]) * 50).abs().clamp(0, 255).to(dtype)
        share = share.permute(*reversed(range(len(shape))))
        shares.append(share if rng.random() < 0.5 else share.contiguous())
    return shares, torch.cat(shares, dim)


def check_random_trees(rank):
    small, most_posted = exchange._SMALL, gathering._MOST_POSTED_PER_RANK
    for size in (1, 2, 3, 4):
        members = list(range(4 - size, 4))
        group = dist.new_group(members)
        for seed in range(40 if rank in members else 0):
            exchange._SMALL = small if seed % 2 else 0  # the routes that large batches take
            gathering._MOST_POSTED_PER_RANK = 0 if seed % 3 else most_posted
            rng = random.Random(seed)
            torch.manual_seed(seed)
            dim, dst = rng.randint(-3, 2), rng.choice([None, None, *members])
            shares, expected = random_tree(rng, size, dim)
            got = gather(
                shares[members.index(rank)], dim=dim, dst=dst, group=group, lists="structure"
            )
            same(got, expected if dst in (None, rank) else None)


@pytest.mark.ranks
def test_random_trees_match_cat_at_one_to_four_ranks():
    on_ranks(4, check_random_trees)


def check_several_rows_for_a_sample(rank):
    from accelerate.data_loader import BatchSamplerShard

    def check(ids, counts):
        """Each row says which sample it is of, and which of that sample's rows it is."""
        seen = collections.Counter()
        rows = [seen.update([i]) or 10 * i + (seen[i] - 1) % counts[i] for i in ids]
        expected = [10 * i + row for i, count in enumerate(counts) for row in range(count)]
        got = gather({"list": rows, "tensor": torch.tensor(rows).long()}, index=ids)
        assert got["list"] == got["tensor"].tolist() == expected

    for length in (2, 5, 7, 9, 13):
        ragged = [3 - i % 3 for i in range(length)]
        strided = list(DistributedSampler(range(length), seed=length))
        check(strided * 3, [3] * length)
        check(random.Random(rank).sample(strided * 4, 4 * len(strided)), [4] * length)
        shard = BatchSamplerShard(BatchSampler(range(length), 3, False), 3, rank)
        for ids in (strided, [i for batch in shard for i in batch]):
            for counts in ([1] * length, [3] * length, ragged):
                check([i for i in ids for _ in range(counts[i])], counts)


def check_three_ranks(rank):
    whole = torch.arange(20.0).view(5, 4)
    own = whole.split([2, 0, 3])[rank]
    same(gather(own), whole)
    same(gather(own.T, dim=1), whole.T)
    same(gather(own.T, dim=-1), whole.T)
    for nothing in (torch.empty(0, dtype=torch.int8), [], np.empty((9, 0))):
        same(gather(own.T if len(own) else nothing, dim=1), whole.T)

    ids = list(DistributedSampler(range(7), shuffle=False))
    rows = {"id": torch.tensor(ids)[None], "name": [f"n{i}" for i in ids]}
    got = gather(rows, dim=1, order="interleave", length=7)
    assert (got["id"].tolist(), got["name"]) == ([list(range(7))], [f"n{i}" for i in range(7)])
    ids = list(DistributedSampler(range(7), seed=3))
    same(gather(np.array(ids, np.uint16), index=ids), np.arange(7, dtype=np.uint16))
    assert gather(list(range(rank, 7, 3)), order="interleave") == list(range(7))
    same(gather(torch.ones(0, 2), index=[]), torch.ones(0, 2))

    check_several_rows_for_a_sample(rank)

    lopsided = torch.arange(2**20 if rank == 1 else 1)
    same(gather(lopsided), torch.cat([torch.arange(1), torch.arange(2**20), torch.arange(1)]))


@pytest.mark.ranks
def test_uneven_batches_and_dataset_order():
    on_ranks(3, check_three_ranks)


def check_two_ranks(rank):
    same(gather(torch.full((2, 3), rank)), torch.arange(2).repeat_interleave(6).view(4, 3))
    same(gather(torch.tensor(rank), dim=2), torch.arange(2))
    assert gather({"s": f"r{rank}", "n": rank, "t": (0.5,) * rank, "e": []}) == (
        {"s": ["r0", "r1"], "n": [0, 1], "t": (0.5,), "e": []}
    )
    assert gather({"a": [], "b": ["x"]}) == {"a": [], "b": ["x", "x"]}
    got = gather(Pair(torch.full((2 - rank,), rank), [["a", "猫"], ["c"]][rank]))
    assert (type(got), got.left.tolist(), got.right) == (Pair, [0, 0, 1], ["a", "猫", "c"])
    assert gather(np.array(["a" * (rank + 1)])).tolist() == ["a", "aa"]
    got = gather(Output(torch.ones(1, requires_grad=True) * rank))
    assert (got.logits.tolist(), got.logits.requires_grad, got.attention) == ([0, 1], False, None)

    torch.manual_seed(0)
    image = torch.rand(2, 3, 4, 5)
    sources = [
        image.to(memory_format=torch.channels_last),
        image.mT,
        image > 0.5,
        image[:1, 0, 0, 0],
    ]
    sources += [
        image.bfloat16(),
        torch.complex(image, image).conj(),
        image[:1].expand(2, -1, -1, -1),
    ]
    with torch.inference_mode():
        for source in sources:
            same(gather(source), torch.cat([source, source]))

    for tree in (sources, [*sources, torch.rand(2**18)], [*sources, torch.ones(2**18 + rank)]):
        before = dist.group.WORLD._get_sequence_number_for_group()
        got = gather(tree, lists="structure")
        assert dist.group.WORLD._get_sequence_number_for_group() == before + 1
        same(got[: len(sources)], [torch.cat([source, source]) for source in sources])
    same(gather(image[0]), image[0].repeat(2, 1, 1))  # so small that it rides on the roll call
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 1


@pytest.mark.ranks
def test_forms_and_memory_layouts():
    on_ranks(2, check_two_ranks)


def test_a_field_may_have_the_name_of_a_tensors_attribute():
    fields = {"dtype": torch.bfloat16, "shape": "wide", "ndim": torch.ones(2), "items": None}
    for kind in (dataclasses.make_dataclass("A", fields), collections.namedtuple("B", fields)):
        got = gather(kind(**fields))
        assert (type(got), got.dtype, got.shape) == (kind, torch.bfloat16, ["wide"])
        assert (got.ndim.tolist(), got.items) == ([1, 1], None)
    assert gather(collections.UserDict(dtype="half")) == {"dtype": ["half"]}


def test_one_process_needs_no_group_and_never_aliases_its_input():
    source = torch.ones(2, 3)
    got = gather({"x": source, "y": torch.tensor(4), "z": "a"})
    got["x"].zero_()
    assert (source.sum(), got["x"].shape, got["y"].tolist(), got["z"]) == (6, (2, 3), [4], ["a"])


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"order": "random"}, "unknown order"),
        ({"length": 1}, "only with order='interleave'"),
        ({"order": "interleave", "length": 3}, "only 2 rows"),
        ({"index": [0, 1], "order": "interleave"}, "drop order="),
        ({"index": [0]}, "leaf 'x' has 2 rows but index has 1"),
        ({"dim": 1}, r"leaf 'x' has shape \(2,\), which has no dim 1"),
        ({"dst": 1}, "not a global rank"),
        ({"lists": "samples"}, "unknown lists='samples'"),
        ({"timeout": -1}, "positive"),
    ],
)
def test_bad_options(options, says):
    with pytest.raises(ValueError, match=says):
        gather({"x": torch.ones(2)}, **options)


def test_a_tree_that_contains_itself_is_refused():
    tree = {}
    tree["again"] = tree
    with pytest.raises(ValueError, match="nested more than 32 deep"):
        gather(tree)
