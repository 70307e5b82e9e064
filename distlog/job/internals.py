"""Every private name of torch and torchdata that distlog uses.

Any release may move one. So each function here has a fallback, and its docstring says what is lost
without the name. Add no use of a private name anywhere else.
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

F = TypeVar("F", bound=Callable[..., Any])

# torch.compile


def skip_tracing(function: F) -> F:
    """Have dynamo run `function`, and all that it calls, as plain Python.

    The public `torch.compiler.disable` is the last resort: it imports dynamo, which takes seconds,
    and its wrapper costs as much as recording a scalar.
    """
    for mark in (_mark_code, _wrap_with_tracing_off, torch.compiler.disable):
        with contextlib.suppress(AttributeError, TypeError, ImportError):
            marked = cast(F, mark(function))
            marked.__dict__["_torchdynamo_disable"] = True
            return marked
    return function  # dynamo cannot be imported, so nothing is traced


def _mark_code(function: F) -> F:
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _wrap_with_tracing_off(function: F) -> F:
    """For torch 2.6, which can mark a function but not what it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    set_tracer = frames.set_eval_frame

    @functools.wraps(function)
    def untraced(*args: Any, **kwargs: Any) -> Any:
        tracer = set_tracer(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_tracer(tracer)

    frames.skip_code(cast(Any, untraced).__code__)
    return cast(F, untraced)


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing dynamo. Else the graph breaks."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


# Autograd

# -1 outside a backward pass. The fallback never says so, which costs each call a look at the stack.
backward_pass_id: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", lambda: 0)

# Tensors and devices


def norms(tensors: Sequence[torch.Tensor], dtype: torch.dtype | None = None) -> list[torch.Tensor]:
    """Each tensor's 2-norm, computed in `dtype`. The fallback launches a kernel for each."""
    if fused := getattr(torch, "_foreach_norm", None):
        return list(fused(tensors, 2, dtype=dtype))
    return [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]


def own_members(module: torch.nn.Module) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Its own parameters and its children, some of which may be None. The fallback is slower."""
    try:
        return module._parameters, module._modules
    except AttributeError:
        return dict(module.named_parameters(recurse=False)), dict(module.named_children())


def is_flattened(parameter: torch.Tensor) -> bool:
    """Whether FSDP1 manages it. Without the mark, its shard passes for a whole parameter."""
    return hasattr(parameter, "_fsdp_flattened")


def use_count(tensor: torch.Tensor) -> int:
    """How many owners the tensor has in C++, or 0 if that is unknown."""
    count = getattr(tensor, "_use_count", None)
    return int(count()) if count else 0


def cuda_stream_handle(index: int) -> int:
    """The address of a card's current stream. The fallback costs more than a kernel launch."""
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    handle: int = raw(index) if raw else torch.cuda.current_stream(index).cuda_stream
    return handle


def has_cuda_context(index: int) -> bool:
    """Never opens one. The fallback overlooks a context in which torch has allocated nothing."""
    if has_context := getattr(torch._C, "_cuda_hasPrimaryContext", None):
        return bool(has_context(index))
    try:
        return torch.cuda.max_memory_reserved(index) > 0
    except RuntimeError:  # a pluggable allocator keeps no statistics
        return False


# Process groups


def group_store(group: Any) -> Any:
    """The group's store, or None if torch offers no way to it. 2.6 has only the private one."""
    if find := getattr(dist.distributed_c10d, "_get_process_group_store", None):
        return find(group)
    return group.get_group_store() if hasattr(group, "get_group_store") else None


def group_timeout(group: Any) -> float:
    """The group's timeout in seconds, or else torch's default."""
    try:
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    except (AttributeError, IndexError, RuntimeError):
        return dist.constants.default_pg_timeout.total_seconds()


def process_groups() -> list[Any]:
    """All that this process belongs to, or else only the default one."""
    try:
        return list(dist.distributed_c10d._world.pg_names)
    except AttributeError:
        return [dist.group.WORLD] if dist.is_initialized() else []


def recorded_collectives() -> Iterator[list[dict[str, Any]]]:
    """The entries in each of the Flight Recorder's buffers that can be read, oldest first.

    Call it on a thread of its own, which it moves to a card, and which a sick card can block.
    """
    yield _entries("_dump_fr_trace_json")  # gloo's
    # From torch 2.15 on, each backend has a buffer, and "nccl" records under one of two names.
    backends = {"nccl2", "nccl-lazy"}
    for group in process_groups():
        with contextlib.suppress(ValueError, RuntimeError):  # it has just been destroyed
            backends.update(re.findall(r":([^,]+)", dist.get_backend_config(group)))
    for backend in sorted(backends - {"gloo"}):
        yield _entries("_dump_fr_trace_json", backend=backend)
    # The older NCCL's dump queries CUDA events. On card 0, a new thread's, that opens a context.
    cards = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    if (card := next(filter(has_cuda_context, cards), None)) is not None:
        torch.cuda.set_device(card)
        yield _entries("_dump_nccl_trace_json")


def _entries(function: str, **options: str) -> list[dict[str, Any]]:
    with_entries, only_active = True, False
    try:
        dump = getattr(torch._C._distributed_c10d, function)(with_entries, only_active, **options)
        return list(json.loads(dump).get("entries", []))
    except (AttributeError, TypeError, RuntimeError, ValueError):
        return []


# torchdata


class LoaderProgress(NamedTuple):
    """How far a StatefulDataLoader is in its epoch, counting what came before a resume."""

    batches_given: int
    batches_drawn: int  # from its sampler, which runs ahead when there are workers
    samples_drawn: int | None  # where the sampler of batches counts them


def loader_progress(loader: Any) -> LoaderProgress | None:
    """None if torchdata no longer says."""
    try:
        iterator = loader._iterator
        samples = getattr(iterator._sampler_iter, "samples_yielded", None)
        return LoaderProgress(iterator._num_yielded, iterator._sampler_iter_yielded, samples)
    except AttributeError:
        return None
