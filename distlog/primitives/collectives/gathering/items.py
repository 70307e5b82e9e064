"""The items of a list as MessagePack. Nothing is pickled, and decoding runs no sender's code."""

import dataclasses
import enum
import functools
import numbers
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec import msgpack

from distlog.job.checks import check_nesting
from distlog.job.device.tensors import plain
from distlog.job.device.transfer import as_bytes

_NATIVE = frozenset({str, bytes, int, float, bool, type(None)})
_Tag = enum.IntEnum(
    "_Tag", "TUPLE SET FROZENSET DICT COMPLEX BYTEARRAY TEXT INT PATH ARRAY TENSOR RECORD"
)
_CONTAINERS = {_Tag.TUPLE: tuple, _Tag.SET: set, _Tag.FROZENSET: frozenset}
_PATHS = (Path, PureWindowsPath, PurePosixPath, PurePath)


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def joined_strings(items: Sequence[Any]) -> str | None:
    """The items between NULs, if all are strings. Quicker than to look at each one's type."""
    try:
        return "\0".join(items)
    except TypeError:
        return None


class ItemCodec:
    """Encodes and decodes the lists of one gather.

    A tensor on an accelerator stays there: its bytes join `on_device`, and its item holds their
    offset.
    """

    def __init__(self, takes_any_item: bool) -> None:
        self.takes_any_item = takes_any_item
        self.on_device: list[torch.Tensor] = []
        self._offset = 0
        self._classes: dict[tuple[str, str], type] = {}
        self._what = ""

    def encode(self, items: list[Any], what: str) -> bytearray:
        self._what = what
        # Strings alone, the usual list, cross as one string, which is quicker in both directions.
        text = joined_strings(items)
        is_text = text is not None and text.count("\0") == len(items) - 1
        return bytearray(msgpack.encode(self._lower(text if is_text else items, 0)))

    def decode(self, encoded: Any, on_device: torch.Tensor | None) -> list[Any]:
        """One rank's items, given the bytes of its `on_device`."""

        def lift(tag: int, data: memoryview) -> Any:
            return self._lift(_Tag(tag), msgpack.decode(data, ext_hook=lift), on_device)

        items: str | list[Any] = msgpack.decode(encoded, ext_hook=lift)
        return items.split("\0") if isinstance(items, str) else items

    def _lower(self, node: Any, depth: int) -> Any:
        """The node in MessagePack's own types."""
        if type(node) in _NATIVE or (type(node) is list and _NATIVE.issuperset(map(type, node))):
            try:
                return msgspec.Raw(msgpack.encode(node))
            except (OverflowError, UnicodeEncodeError):
                pass  # MessagePack has no room for a huge integer, or a name that is not Unicode
        check_nesting(depth, self._what)
        if isinstance(node, list):
            return [self._lower(item, depth + 1) for item in node]
        if isinstance(node, Mapping):
            if all(type(key) is str and key.isascii() for key in node):
                return {key: self._lower(item, depth + 1) for key, item in node.items()}
            return _tagged(_Tag.DICT, [self._lower(list(pair), depth) for pair in node.items()])
        if isinstance(node, torch.Tensor):
            return self._lower_tensor(plain(node, f"{self._what} holds a tensor that"))
        is_array = isinstance(node, np.ndarray) and not isinstance(node, np.ma.MaskedArray)
        if is_array and not (node.dtype.hasobject or node.dtype.names):
            return _tagged(_Tag.ARRAY, [node.dtype.str, node.shape, node.tobytes()])
        if (names := field_names(type(node))) is not None:
            name = type(node).__module__, type(node).__qualname__
            self._classes[name] = type(node)
            fields = self._lower([getattr(node, field) for field in names], depth)
            return _tagged(_Tag.RECORD, [*name, fields])
        for tag, container in _CONTAINERS.items():
            if isinstance(node, container):
                return _tagged(tag, self._lower(list(node), depth))
        return self._lower_scalar(node)

    def _lower_scalar(self, node: Any) -> Any:
        if node is None or isinstance(node, bool | np.bool_):
            return None if node is None else bool(node)
        if isinstance(node, str):
            text = str.__str__(node)  # the text itself, whatever a subclass would print
            return text if text.isascii() else _tagged(_Tag.TEXT, _utf8(text))
        if isinstance(node, bytes | bytearray):
            return bytes(node) if isinstance(node, bytes) else _tagged(_Tag.BYTEARRAY, node)
        if isinstance(node, numbers.Integral):
            return int(node) if abs(int(node)) < 2**63 else _tagged(_Tag.INT, hex(int(node)))
        if isinstance(node, numbers.Real):
            return float(node)
        if isinstance(node, complex | np.complexfloating):
            return _tagged(_Tag.COMPLEX, [float(node.real), float(node.imag)])
        if isinstance(node, PurePath):
            kind = next(place for place, kind in enumerate(_PATHS) if isinstance(node, kind))
            return _tagged(_Tag.PATH, [kind, _utf8(str(node))])
        raise TypeError(
            f"{self._what} holds a value of type {type(node).__name__}, and nothing is pickled; "
            "an item may hold numbers, strings, bytes, paths, tensors and plain arrays, in dicts, "
            "lists, tuples, sets and dataclasses"
        )

    def _lower_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_meta:
            raise ValueError(f"{self._what} holds a tensor on the meta device, which has no values")
        raw = as_bytes(tensor)
        form = [dtype_name(tensor.dtype), list(tensor.shape)]
        if tensor.is_cpu:
            return _tagged(_Tag.TENSOR, [*form, raw.numpy().data])
        self.on_device.append(raw)
        self._offset += len(raw)
        return _tagged(_Tag.TENSOR, [*form, self._offset - len(raw)])

    def _lift(self, tag: _Tag, content: Any, on_device: torch.Tensor | None) -> Any:
        match tag:
            case _Tag.DICT:
                return dict(content)
            case _Tag.COMPLEX:
                return complex(*content)
            case _Tag.BYTEARRAY:
                return bytearray(content)
            case _Tag.TEXT:
                return content.decode(errors="surrogatepass")
            case _Tag.INT:
                return int(content, 16)
            case _Tag.PATH:
                return _PATHS[content[0]](content[1].decode(errors="surrogatepass"))
            case _Tag.ARRAY:
                return np.ndarray(content[1], content[0], content[2]).copy()
            case _Tag.TENSOR:
                return _tensor(getattr(torch, content[0]), content[1], content[2], on_device)
            case _Tag.RECORD:
                return self._record(*content)
        return _CONTAINERS[tag](content)

    def _record(self, module: str, name: str, fields: list[Any]) -> Any:
        """A dataclass or named tuple, of a class that this rank has already. Imports nothing."""
        kind: Any = self._classes.get((module, name)) or functools.reduce(
            lambda owner, step: getattr(owner, step, None), name.split("."), sys.modules.get(module)
        )
        if not isinstance(kind, type) or (names := field_names(kind)) is None:
            raise TypeError(
                f"gather: another rank sent a {module}.{name}, a class that this rank cannot "
                "find; define it at the top level of a module that every rank imports"
            )
        if issubclass(kind, tuple):
            return tuple.__new__(kind, fields)
        record = object.__new__(kind)  # __init__ may have other parameters, or side effects
        for field, value in zip(names, fields, strict=True):
            object.__setattr__(record, field, value)
        return record


def _tagged(tag: _Tag, content: Any) -> msgpack.Ext:
    return msgpack.Ext(int(tag), msgpack.encode(content))


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def field_names(kind: type) -> list[str] | None:
    """Of a dataclass or a named tuple. None for any other class."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def _tensor(
    dtype: torch.dtype, shape: list[int], source: bytes | int, on_device: torch.Tensor | None
) -> torch.Tensor:
    """A tensor with memory of its own, so that keeping one item does not keep them all."""
    if isinstance(source, bytes):
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        as_bytes(tensor).numpy()[:] = np.frombuffer(source, np.uint8)
        return tensor
    assert on_device is not None
    tensor = on_device.new_empty(shape, dtype=dtype)
    as_bytes(tensor).copy_(on_device[source : source + tensor.nbytes])
    return tensor
