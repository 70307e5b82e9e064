"""A model's parameters, under the names that its author gave them."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from distlog.job.internals import is_flattened, own_members

Name: TypeAlias = tuple[str, ...]

# Where torch.compile, activation checkpointing and Fabric keep the module that they wrap.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_forward_module", "_original_module"}
# Their child `module` is a wrapped model, and not a layer that has this name.
_WRAPPERS = (DistributedDataParallel, torch.nn.DataParallel, AveragedModel)


class Parameters:
    """Each parameter once. A shared one keeps its first name, as in `named_parameters()`."""

    def __init__(self, model: object, call: str) -> None:
        """`model` is a module, or a list or dict of modules or parameters, named or not."""
        self.tensors: list[torch.Tensor] = []
        self.names: dict[int, Name] = {}  # by the tensor's id; empty for one that came unnamed
        self._call = call
        if inspect.isgenerator(model) and inspect.getgeneratorstate(model) == inspect.GEN_CLOSED:
            raise ValueError(f"{call}: this generator has been used up; keep a list of its items")
        if isinstance(model, torch.nn.Module):
            self._walk(model, ())
        elif isinstance(model, Iterable) and not isinstance(model, str | torch.Tensor):
            for name, item in _named(model):
                self._add(item, name)
        else:
            self._add(model, ())
        if any(map(is_flattened, self.tensors)):
            raise TypeError(
                f"{call}: FSDP1 flattens parameters and hides where their parts are; use FSDP2 "
                "(fully_shard)"
            )

    def _add(self, item: Any, name: Name) -> None:
        if not isinstance(item, torch.nn.Module):
            item = getattr(item, "submod", item)  # a PipelineStage
        if isinstance(item, torch.nn.Module):
            self._walk(item, name)
        elif not isinstance(item, torch.Tensor):
            raise TypeError(
                f"{self._call}: got a {type(item).__name__}; pass the model, a list of modules, "
                "or named parameters"
            )
        elif id(item) not in self.names:
            self.names[id(item)] = name
            self.tensors.append(item)

    def _walk(self, module: torch.nn.Module, path: Name) -> None:
        """Several times as fast as `named_parameters()`, which joins every name."""
        parameters, children = own_members(module)
        for name, parameter in parameters.items():
            if parameter is not None and id(parameter) not in self.names:
                self.names[id(parameter)] = (*path, name)
                self.tensors.append(parameter)
        for name, child in children.items():
            is_wrapped = name in _WRAPPED or (name == "module" and isinstance(module, _WRAPPERS))
            if child is not None:
                self._walk(child, path if is_wrapped else (*path, name))


def _named(items: Iterable[Any]) -> Iterator[tuple[Name, Any]]:
    pairs = items.items() if isinstance(items, Mapping) else items
    named: list[tuple[list[str], Any]] = []
    for pair in pairs:
        if isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str):
            named.append(([part for part in pair[0].split(".") if part not in _WRAPPED], pair[1]))
        else:
            named.append(([], pair))
    is_wrapped = all(len(name) > 1 and name[0] == "module" for name, _ in named)  # as by DDP
    return ((tuple(name[is_wrapped:]), item) for name, item in named)
