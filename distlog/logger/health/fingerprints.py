"""A rank's half of `check_replicas`: a fingerprint of each value, and who else should hold it.

Host memory is hashed at once. A device reduces each tensor to a few thousand bytes of sums, which
travel to the host as logged values do and are hashed there by a background thread.
"""

import functools
import itertools
import json
import numbers
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import torch
import xxhash

from distlog.job.checks import check_nesting
from distlog.job.device import streams
from distlog.job.device.readback import Array, Fence, Readback, has_passed
from distlog.job.device.tensors import from_array, is_dtensor, plain
from distlog.job.device.transfer import as_bytes
from distlog.job.mesh import Place, visible_stage
from distlog.job.parameters import Parameters
from distlog.sinks.formatting import utf8

_PIECE = 2**24  # bytes; a piece is copied at most twice, if it is neither dense nor aligned
_ROW = 256  # words
_MOST_WAITING = 1_000  # calls

_Part: TypeAlias = bytes | Array | torch.Tensor


class Sharing(msgspec.Struct, frozen=True, array_like=True):
    """What decides which ranks hold a copy of a value."""

    first: int | None = None  # for a DTensor, the lowest rank of its mesh that holds this shard
    shard: tuple[int, ...] = ()  # its coordinates along the dimensions that split it
    on_host: bool = True  # a device's fingerprint of the same bits is another


class Section(msgspec.Struct, frozen=True, array_like=True):
    """The values of one call that the same ranks hold."""

    holders: Sharing
    packed_names: bytes  # the writer unpacks them only when fingerprints differ
    digests: bytes  # eight for each name

    def names(self) -> list[str]:
        try:
            return list(json.loads(zlib.decompress(self.packed_names)))
        except zlib.error as error:
            raise ValueError(f"damaged names: {error}") from None


class Fingerprints(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """What one rank sends for one call."""

    step: int
    call: int  # how many calls this rank had already made at this step
    part: tuple[int, ...]  # equal for the ranks that hold the same part of the model
    has_mesh: bool
    sections: list[Section]


class _Value(NamedTuple):
    name: str
    parts: list[Any]  # once shortened: bytes, and arrays that the device has yet to fill in


class FingerprintsOnTheirWay:
    """Makes no device call, so any thread may use it."""

    def __init__(
        self, heading: Fingerprints, values: dict[Sharing, list[_Value]], fence: Fence
    ) -> None:
        self._heading = heading
        self._values = values
        self._fence = fence

    def has_arrived(self) -> bool:
        return has_passed(self._fence)

    def finish(self) -> Fingerprints:
        sections = []
        for holders, values in self._values.items():
            names = zlib.compress(json.dumps([value.name for value in values]).encode(), 1)
            digests = [xxhash.xxh3_64_digest(b"".join(map(bytes, v.parts))) for v in values]
            sections.append(Section(holders, names, b"".join(digests)))
        return msgspec.structs.replace(self._heading, sections=sections)


class Fingerprinter:
    """One rank's calls of `check_replicas`."""

    def __init__(self, place: Place | None, world_size: int) -> None:
        self._place = place
        self._world_size = world_size
        self._calls: Counter[int] = Counter()  # at the latest step
        # Any recording thread appends, and the dispatcher takes. If that is stuck, the oldest go.
        self._on_their_way: deque[FingerprintsOnTheirWay] = deque(maxlen=_MOST_WAITING)

    @property
    def has_work(self) -> bool:
        return bool(self._on_their_way)

    @functools.cached_property
    def _part(self) -> tuple[int, ...]:
        return self._place.model_part if self._place else visible_stage()

    def send(self, what: object, step: int) -> None:
        self._on_their_way.append(self.take(what, step))

    def arrived(self) -> Iterator[Fingerprints]:
        """For the dispatcher."""
        for _ in range(len(self._on_their_way)):
            if not self._on_their_way[0].has_arrived():
                return
            yield self._on_their_way.popleft().finish()

    def take(self, what: object, step: int) -> FingerprintsOnTheirWay:
        values = self._values(what)
        # A loop of its own: hashing empties the caches, which slows any Python in between.
        readback = Readback()
        for value in itertools.chain(*values.values()):
            value.parts[:] = [_shortened(part, readback) for part in value.parts]
        heading = Fingerprints(step, self._calls[step], self._part, bool(self._place), [])
        self._calls = Counter({step: heading.call + 1})
        return FingerprintsOnTheirWay(heading, values, readback.fence())

    def _values(self, what: object) -> dict[Sharing, list[_Value]]:
        """Views of the values that another rank may hold too. Nothing is copied or read."""
        values: dict[Sharing, list[_Value]] = defaultdict(list)
        placed: dict[object, Sharing | None] = {}
        for name, value in _leaves(what):
            holders: Sharing | None = Sharing()
            if is_dtensor(value):
                layout = id(value.device_mesh), value.placements
                if layout not in placed:
                    placed[layout] = self._holders_of(value)
                holders = placed[layout]
                value = value.detach().to_local()
            if holders is None or self._world_size == 1:
                continue
            if isinstance(value, torch.Tensor):
                holders = Sharing(holders.first, holders.shard, streams.of(value) is None)
                parts = list(_tensor_parts(value, f"check_replicas: {name!r}"))
            else:
                parts = [_constant_bytes(value)]
            values[holders].append(_Value(name, parts))
        return values

    def _holders_of(self, tensor: Any) -> Sharing | None:
        """None if no other rank can have a copy, as under plain FSDP2."""
        mesh = tensor.device_mesh
        coordinates = mesh.get_coordinate()
        if coordinates is None or any(placement.is_partial() for placement in tensor.placements):
            return None
        split = [dim for dim, one in enumerate(tensor.placements) if not one.is_replicate()]
        index = tuple(at if dim in split else slice(None) for dim, at in enumerate(coordinates))
        with torch.device("cpu"):  # a newer mesh builds this tensor on the default device
            copies = mesh.mesh[index].flatten().tolist()
        has_copies_outside = self._place is not None and mesh.size() < self._world_size
        if len(copies) == 1 and not has_copies_outside:
            return None
        return Sharing(min(copies), tuple(coordinates[dim] for dim in split))


def _leaves(what: object) -> list[tuple[str, Any]]:
    if not isinstance(what, torch.nn.Module | Mapping | list | tuple | Iterator):
        raise TypeError(
            f"check_replicas: got a {type(what).__name__}; pass a module, or a dict of tensors "
            "and numbers"
        )
    if isinstance(what, Iterator):  # as named_parameters() is
        what = list(what)
        if not what:
            raise ValueError("check_replicas: the iterator is empty; has it been used up?")
    return [(utf8(".".join(path)), leaf) for path, leaf in _walk(what, ())]


def _walk(item: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    check_nesting(len(path), "check_replicas: the argument")
    if isinstance(item, torch.nn.Module):
        parameters = Parameters(item, "check_replicas")
        for tensor in parameters.tensors:
            if not torch.nn.parameter.is_lazy(tensor):
                yield (*path, *parameters.names[id(tensor)]), tensor
    elif isinstance(item, Mapping):
        for key, child in item.items():
            yield from _walk(child, (*path, str(key)))
    elif isinstance(item, list | tuple):
        for place, child in enumerate(item):
            is_named = not path and isinstance(child, tuple) and len(child) == 2
            name, child = child if is_named and isinstance(child[0], str) else (str(place), child)
            yield from _walk(child, (*path, name))
    elif isinstance(item, np.ndarray):
        yield path, from_array(item, f"check_replicas: {'.'.join(path)!r}")
    elif isinstance(item, torch.Tensor | numbers.Number | np.bool_ | str | None):
        yield path, item
    elif hasattr(item, "submod"):  # a PipelineStage
        yield from _walk(item.submod, path)
    else:
        raise TypeError(
            f"check_replicas: {'.'.join(path)!r} is a {type(item).__name__}; pass modules, tensors "
            "and numbers"
        )


def _constant_bytes(value: Any) -> bytes:
    """Equal numbers give equal bytes, whatever their types."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return hex(int(value)).encode()
    return ascii(str(value)).encode()


def _tensor_parts(tensor: torch.Tensor, what: str) -> Iterator[_Part]:
    is_wrapper = type(tensor) is not torch.nn.Parameter and hasattr(tensor, "__tensor_flatten__")
    if is_wrapper and type(tensor).__name__ != "AsyncCollectiveTensor":
        for inner in tensor.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            yield from _tensor_parts(getattr(tensor, inner), what)  # as in float8 training
        return
    if tensor.is_meta:
        raise ValueError(f"{what} is on the meta device, where it has no values yet")
    tensor = plain(tensor, what)
    stream = streams.of(tensor)
    streams.refuse_capture(stream, what)
    yield f"{tensor.dtype}{tuple(tensor.shape)}".encode()
    for piece in _pieces(tensor):
        is_a_view = stream is None and piece.is_contiguous() and not piece.is_conj()
        yield as_bytes(piece).numpy() if is_a_view else piece


def _shortened(part: _Part, readback: Readback) -> bytes | Array:
    if isinstance(part, bytes):
        return part
    if isinstance(part, np.ndarray):
        return xxhash.xxh3_64_digest(part.data)
    if stream := streams.of(part):
        return readback.copy(_sums(as_bytes(part)), stream)
    return xxhash.xxh3_64_digest(as_bytes(part).numpy().data)


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """They depend on the shape alone, so the layout in memory does not change a fingerprint."""
    if tensor.nbytes > _PIECE:
        rows = _PIECE * len(tensor) // tensor.nbytes
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _pieces(part)
    elif tensor.numel():
        yield tensor


def _sums(data: torch.Tensor) -> torch.Tensor:
    """The wrapping sums of the bytes' columns of words, and the same again for their rows' sums.

    Two words differ in their row or in their column, so a change to one or two always shows,
    which is all that one changed bit or two swapped elements can make. Sums need no temporary.
    """
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.nn.functional.pad(data, (0, -len(data) % 8))
    words = data.view(torch.int64)
    parts = []
    while len(words) > _ROW:
        whole = len(words) - len(words) % _ROW
        rows = words[:whole].view(-1, _ROW)
        parts += [rows.sum(0), words[whole:]]
        words = rows.sum(1)
    return torch.cat([*parts, words]) if parts else words
