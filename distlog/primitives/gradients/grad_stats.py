"""Gradient statistics that stay on the device."""

import math
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from distlog.job.checks import whole_number
from distlog.job.device.tensors import is_dtensor
from distlog.job.eager import eager
from distlog.primitives.collectives.exchange import upload
from distlog.primitives.gradients.norms import on_one_device, paired_norms
from distlog.primitives.gradients.sharded import sharded_norms

_NAMES = ("min", "max", "mean", "std", "median")
_KEYS = ("grad_norm/total", *(f"grad_{of}/{name}" for of in ("norm", "ratio") for name in _NAMES))
# Where torch.compile, activation checkpointing and Fabric keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module", "_original_module")


@eager
def grad_stats(model: torch.nn.Module, *, depth: int | None = None) -> dict[str, torch.Tensor]:
    """Statistics over the parameters' gradient norms, as 0-d tensors.

    Local, except for a model with sharded DTensor parameters (FSDP2, tensor parallelism), where
    it is collective over their mesh. Never waits for the device, except to coalesce a sparse
    gradient.

    Gives `grad_norm/{total,min,max,mean,std,median}` and `grad_ratio/{min,max,mean,std,median}`.
    A ratio is gradient norm over parameter norm, leaving out all-zero parameters. Parameters with
    no gradient are left out, and a model with none gives an empty dict.

    `depth=2` adds `grad_norm/layer/blocks.0` and so on: the norm of all gradients within each
    module that many names deep, not counting the names of wrappers such as DDP.

    >>> layer = torch.nn.Linear(2, 1, bias=False)
    >>> layer.weight.grad = torch.tensor([[3.0, 4.0]])
    >>> grad_stats(layer)["grad_norm/total"].item()
    5.0
    >>> grad_stats(torch.nn.Sequential(layer), depth=1)["grad_norm/layer/0"].item()
    5.0
    """
    if depth is not None:
        depth = whole_number("grad_stats: depth", depth, least=1)
    parameters = _parameters(model)
    whole, sharded = parameters, []
    if set(map(type, parameters)) - {torch.nn.Parameter}:
        whole = [parameter for parameter in parameters if not is_dtensor(parameter)]
        sharded = [parameter for parameter in parameters if is_dtensor(parameter)]
    with torch.no_grad():
        parts = sharded_norms(sharded)
        parts += paired_norms(whole)
        if not parts:
            return {}
        table = torch.cat(on_one_device([part.norms for part in parts]), dim=1)
        stats = dict(zip(_KEYS, _summarise(table).unbind(), strict=True))
        if depth is not None:
            measured = [parameter for part in parts for parameter in part.parameters]
            stats |= _by_layer(table[0], measured, _layers(model, depth))
        return stats


def _parameters(model: Any) -> list[torch.Tensor]:
    """Like `model.parameters()`, which spends most of its time building names."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"grad_stats: pass the model, not a {type(model).__name__}")
    found: dict[int, torch.Tensor] = {}
    modules: list[Any] = [model]
    for module in modules:
        if module is None:
            continue
        state = module.__dict__
        own, children = state["_parameters"], state["_modules"]
        if "_fsdp_wrapped_module" in children or "_flat_param" in own or "_flat_param" in state:
            raise TypeError(
                "grad_stats: FSDP1 flattens parameters, so their own norms are lost; use FSDP2 "
                "(fully_shard), or log the total that model.clip_grad_norm_() returns"
            )
        for parameter in own.values():
            if parameter is not None:
                found[id(parameter)] = parameter
        if children:
            modules += children.values()
    return list(found.values())


def _layers(model: Any, depth: int) -> dict[int, str]:
    """The layer of each parameter, by id. A shared one goes to its first, as in named_parameters.

    A parameter above `depth` goes to the module that holds it, or if that is the model, to itself.
    """
    layers: dict[int, str] = {}

    def walk(module: Any, names: tuple[str, ...]) -> None:
        for name, parameter in module._parameters.items():
            layers.setdefault(id(parameter), ".".join(names[:depth]) or name)
        for name, child in module._modules.items():
            if child is not None:
                is_wrapped = name in _WRAPPED or (name == "module" and _is_wrapper(module))
                walk(child, names if is_wrapped else (*names, name))

    walk(model, ())
    return layers


def _is_wrapper(module: Any) -> bool:
    """Whether its child `module` is a wrapped model, and not a layer that has this name."""
    return isinstance(module, DistributedDataParallel | torch.nn.DataParallel | AveragedModel)


def _by_layer(
    gradients: torch.Tensor, parameters: list[torch.Tensor], layers: dict[int, str]
) -> dict[str, torch.Tensor]:
    places: dict[str, list[int]] = {name: [] for name in layers.values()}
    for place, parameter in enumerate(parameters):
        places[layers[id(parameter)]].append(place)
    trained = {f"grad_norm/layer/{name}": own for name, own in places.items() if own}
    order = torch.tensor([place for own in trained.values() for place in own], device="cpu")
    grouped = gradients.index_select(0, upload(order, gradients.device))
    norms = torch._foreach_norm(grouped.split([len(own) for own in trained.values()]))
    return dict(zip(trained, norms, strict=True))


def _summarise(table: torch.Tensor) -> torch.Tensor:
    """From gradient norms over parameter norms, shape (2, n), to the values of `_KEYS`."""
    gradients, sizes = table
    values = torch.stack([gradients, gradients / sizes])
    # Masks in place of indexing, which would have to read the count back from the device.
    left_out = torch.stack([torch.zeros_like(sizes, dtype=torch.bool), sizes == 0])
    count = (len(sizes) - left_out.sum(1, keepdim=True)).clamp_min(1)
    mean = values.masked_fill(left_out, 0).sum(1, keepdim=True) / count
    variance = (values - mean).masked_fill(left_out, 0).square().sum(1, keepdim=True) / count
    ordered = values.masked_fill(left_out, math.inf).sort(1).values
    low, high, below, above = ordered.gather(
        1, torch.cat([count * 0, count - 1, (count - 1) // 2, count // 2], 1)
    ).split(1, 1)
    summary = torch.cat([low, high, mean, variance.sqrt(), (below + above) / 2], 1)
    summary = summary.masked_fill(left_out.all(1, keepdim=True), 0)
    summary = summary.masked_fill(mean.isnan(), math.nan)  # sorting would hide it at the end
    return torch.cat([torch.linalg.vector_norm(gradients).view(1), summary.view(-1)])
