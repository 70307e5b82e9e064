"""Moving many tensors to the host in one copy, without waiting for it."""

from collections.abc import Sequence

import torch

from distlog.job.device.streams import Stream


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's elements in row-major order, as flat uint8. A view where possible."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    dense = tensor.contiguous()
    # Not view(-1), which leaves a size-1 axis whatever stride it had.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


class Download:
    """Tensors on their way from one stream to the host."""

    def __init__(self, stream: Stream, tensors: Sequence[torch.Tensor]) -> None:
        self._forms = [(tensor.dtype, tensor.shape) for tensor in tensors]
        with stream.entered():
            # cat always copies, so the caller may overwrite its tensors as soon as this returns.
            self._pinned = stream.copy_to_host(torch.cat([as_bytes(t) for t in tensors]))
            self._event = stream.record(timed=False)

    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def tensors(self) -> list[torch.Tensor]:
        """The tensors, in ordinary memory that any thread may free. Waits unless arrived."""
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        sizes = [dtype.itemsize * shape.numel() for dtype, shape in self._forms]
        arrived = []
        for (dtype, shape), part in zip(self._forms, self._pinned.split(sizes), strict=True):
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            as_bytes(tensor).copy_(part)
            arrived.append(tensor)
        return arrived
