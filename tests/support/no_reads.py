"""Catching reads from a device without having one."""

import contextlib

import torch._dynamo  # noqa: F401 - else a mode imports it, which reads tensors on torch 2.6
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# Between them the two modes see every way of reading a tensor, and every op that must.
_FUNCTIONS = {"tolist", "numpy", "cpu", "item", "__repr__", "__format__", "__array__"}
_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "histc", "_unique2"}


class ReadBackError(AssertionError):
    pass


class _Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in _FUNCTIONS:
            raise ReadBackError(function)
        return function(*args, **(kwargs or {}))


class _Ops(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        masks = name == "index" and any(i is not None and i.itemsize == 1 for i in args[1])
        if name in _OPS or masks:
            raise ReadBackError(op)
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def no_reads():
    with _Functions(), _Ops():
        yield
