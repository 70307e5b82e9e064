"""gather's `lists=` and `pad=`."""

import collections
import dataclasses
import enum
import math
import pickle
import random
from pathlib import Path, PurePosixPath
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from distlog import RankMismatchError, gather
from tests.support.ranks import on_ranks, raised

Box = collections.namedtuple("Box", "corners label")


@dataclasses.dataclass(frozen=True, slots=True)
class Detection:
    boxes: object
    note: object = None


def spelled(node):
    """Equal exactly when two nestings have the same types, dtypes, shapes and values."""
    if isinstance(node, torch.Tensor | np.ndarray):
        content = node.dtype, tuple(node.shape), repr(node.tolist())
    elif isinstance(node, dict):
        content = [(spelled(key), spelled(value)) for key, value in node.items()]
    elif isinstance(node, list | tuple):
        content = list(map(spelled, node))
    elif isinstance(node, Detection):
        content = spelled([node.boxes, node.note])
    else:
        content = repr(node)
    return type(node), content


ATOMS = [None, True, 0, -(2**63), 2**64 - 1, -(10**30), 0.1, -0.0, math.nan, math.inf, 1 - 2j]
ATOMS += ["", "猫\n", "bad\udcff", b"\x00\xff", bytearray(b"x"), {3}, frozenset("a")]
ATOMS += [Path("a/b.png"), PurePosixPath("/c"), Path("bad\udcff")]
ATOMS += [np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(["a", "bc"]), np.empty((0, 4))]
ATOMS += [torch.tensor(True), torch.ones(0, 4), torch.arange(6).view(2, 3).T.bfloat16()]
ATOMS += [torch.arange(900), torch.tensor([1j]).conj()]


def random_item(rng, depth=0):
    if depth == 3 or rng.random() < 0.4:
        return rng.choice(ATOMS)
    a, b = (random_item(rng, depth + 1) for _ in range(2))
    return rng.choice(
        [[], [a], [a, b], (a, b), {"a": a, 1: b}, {(1, 2): a}, Box(a, b), Detection(a, b)]
    )


def check_random_items(rank):
    for size in (1, 2, 3):
        members = list(range(3 - size, 3))
        group = dist.new_group(members)
        for seed in range(60 if rank in members else 0):
            rng, place = random.Random(seed), members.index(rank)
            samples = [random_item(rng) for _ in range(rng.randint(0, 7))]
            ids, options = list(range(len(samples))), {}
            if seed % 3 == 0:
                cuts = [0, *sorted(rng.randint(0, len(ids)) for _ in members[1:]), len(ids)]
                own = ids[cuts[place] : cuts[place + 1]]
            elif seed % 3 == 1:
                own = (ids + ids[:2])[place::size]
                options = {"order": "interleave", "length": len(ids)}
            else:
                own = rng.sample(ids, len(ids))
                own = (own * 3)[: -(-len(ids) // size) * size][place::size]
                options = {"index": own}
            dst = rng.choice([None, None, *members])
            data = {"items": [samples[i] for i in own], "ids": (torch.tensor(own).long(), None)}
            got = gather(data, lists="batch", dst=dst, group=group, **options)
            expected = {"items": samples, "ids": (torch.tensor(ids).long(), None)}
            assert spelled(got) == spelled(expected if dst in (None, rank) else None), seed


def check_random_padding(rank):
    for seed in range(40):
        rng = random.Random(seed)
        dim, pad = rng.randint(-3, 2), rng.choice([-100, 0, 0.5, math.nan, -math.inf])
        shapes = [[rng.choice([0, 1, 2, 3, 9]) for _ in range(3)] for _ in range(3)]
        shapes[seed % 3][dim] = 2
        shares = [np.arange(math.prod(shape), dtype=float).reshape(shape) for shape in shapes]
        filled = [share for share in shares if share.shape[dim]]
        largest = np.max([share.shape for share in filled], axis=0)
        largest[dim] = 0
        widths = ([(0, max(gap, 0)) for gap in largest - share.shape] for share in filled)
        parts = [np.pad(s, w, constant_values=pad) for s, w in zip(filled, widths, strict=True)]
        got = gather((shares[rank], torch.from_numpy(shares[rank]).half()), dim=dim, pad=pad)
        for leaf in got:
            np.testing.assert_array_equal(leaf, np.concatenate(parts, dim))


def check_examples(rank):
    records = [{"id": number, "text": "abc"[number]} for number in range(3)]
    assert gather(records[rank : rank + 1], lists="batch") == records
    tokens = [[[1, 2], [3]], [[7], [8, 9]], []][rank]
    assert gather(tokens, lists="batch") == [[1, 2], [3], [7], [8, 9]]
    assert spelled(gather([torch.ones(2)][:rank], lists="batch")) == spelled([torch.ones(2)] * 2)
    assert gather([b"a", b"\xff"][:rank]) == [b"a", b"a", b"\xff"]
    assert gather(Path(str(rank))) == [Path("0"), Path("1"), Path("2")]
    got = gather(np.fromiter([[rank, rank]], object), lists="batch")
    assert (got.shape, got.tolist()) == ((3,), [[0, 0], [1, 1], [2, 2]])

    rows = {"x": torch.full((1, 1 + rank), rank), "flag": torch.ones(1, 2).bool(), "n": [rank]}
    got = gather(rows, pad=-100, index=[2 - rank], dst=1)
    if rank == 1:
        assert got["x"].tolist() == [[2, 2, 2], [1, 1, -100], [0, -100, -100]]
        assert (got["flag"].shape, got["n"]) == ((3, 2), [2, 1, 0])
    for dtype, pad in ((torch.bool, -1), (torch.uint8, -1), (torch.long, 0.5), (torch.half, 1e9)):
        with pytest.raises(ValueError, match="cannot hold pad="):
            gather(rows["x"].to(dtype), pad=pad)

    error = raised(gather, [{"a": object() if rank == 1 else 1}], lists="batch")
    assert type(error) is RankMismatchError
    assert "holds a value of type object, and nothing is pickled" in str(error)

    Local = collections.namedtuple("Local", "x")
    found = raised(gather, [Local(1)][:rank], lists="batch")
    assert found is None if rank else "a class that this rank cannot find" in str(found)

    for sizes in ([2, 2, 2], [2, 1, 0], [1, 0, 0]):  # a full batch, and the last of an epoch
        for item in (torch.ones(3, 4, 4), torch.ones(50 + rank), {"boxes": torch.ones(rank, 4)}):
            error = raised(gather, {"x": [item] * sizes[rank]})
            assert type(error) is ValueError
            assert str(error).startswith("gather: leaf 'x' is a list whose items could be samples")
        x, y = gather([torch.ones(sizes[rank], 2), torch.ones(sizes[rank])])
        assert (x.shape, y.shape) == ((sum(sizes), 2), (sum(sizes),))
    assert gather([["a", None], [None], []][rank]) == ["a", None, None]


def check_all(rank):
    with mock.patch.multiple(pickle, dumps=None, loads=None, Pickler=None, Unpickler=None):
        for check in (check_examples, check_random_items, check_random_padding):
            check(rank)


@pytest.mark.ranks
def test_items_stay_whole_and_rows_are_padded():
    on_ranks(3, check_all)


class Split(enum.StrEnum):
    VAL = "val"


def test_subclasses_arrive_as_plain_data_and_tensors_as_copies():
    source = torch.ones(2, requires_grad=True)
    item = [np.float32(0.5), np.int8(3), np.True_, np.str_("a"), Split.VAL, torch.Size([2])]
    item += [collections.Counter("a"), source]
    (got,) = gather([item], lists="batch")
    assert spelled(got) == spelled([0.5, 3, True, "a", "val", (2,), {"a": 1}, torch.ones(2)])
    assert (got[-1].zero_().requires_grad, source.tolist()) == (False, [1, 1])


@pytest.mark.parametrize("texts", [[""], ["", ""], ["a\0b", "c"], ["\0"], ["bad\udcff", "猫"]])
def test_any_strings_arrive_as_they_were(texts):
    assert gather(texts) == texts


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    "data",
    [
        [{"id": 0, "text": "a"}],
        {"tokens": [[1, 2], [3]]},
        [("a", 1), ("b", 2)],
        [{"x": X}, {"y": X}],
        [Detection(X), Detection(X)],
        [X],
        [X, X],
        [X, X[:1].numpy()],
        [X, None],
        [0.0, torch.tensor(0.5)],
        [np.array(["a"]), np.array(["bc"])],
        [torch.ones(2), [X, X]],
    ],
)
def test_a_list_that_could_be_samples_needs_lists(data):
    with pytest.raises(ValueError, match=r"lists='batch'.*lists='structure'"):
        gather(data)
    assert spelled(gather(data, lists="batch")) == spelled(data)


@pytest.mark.parametrize(
    "data",
    [
        [X, X.long()],
        [X, X[:, 0], None],
        [X, ("a", "b")],
        [X, {"y": X}],
        (X, X),
        ({"x": X}, {"x": X}),
    ],
)
def test_items_of_different_kinds_and_tuples_are_structure(data):
    assert spelled(gather(data, order="interleave", length=2)) == spelled(data)


def test_bad_items_and_pads():
    loop = []
    loop.append(loop)
    for lists in ("structure", "batch"):
        with pytest.raises(ValueError, match="nested more than 32 deep"):
            gather(loop, lists=lists)
    with pytest.raises(ValueError, match="meta device"):
        gather([X.to("meta")], lists="batch")
    with pytest.raises(TypeError, match="pad must be the number to fill with"):
        gather(X, pad="0")
