"""Putting gathered rows into the dataset's order."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from distlog.job.device.transfer import as_bytes
from distlog.primitives.collectives.exchange import upload
from distlog.primitives.collectives.gathering.plan import INDEX_PATH, Joint, has_samples


def reorder(joined: dict[str, Any], joints: Iterable[Joint], length: int | None) -> None:
    """Sort by the gathered index if there is one, and otherwise interleave the ranks."""
    by_index = None
    if INDEX_PATH in joined:
        by_index = np.unique(joined[INDEX_PATH].cpu().numpy(), return_index=True)[1]
    for joint in filter(has_samples, joints):
        rows = by_index
        if rows is None:
            place_in_rank = np.concatenate([np.arange(count) for count in joint.rows])
            rows = np.argsort(place_in_rank, kind="stable")[:length]
        batch = joined[joint.path]
        if joint.kind == "list":
            joined[joint.path] = [batch[row] for row in rows.tolist()]
        else:
            chosen = upload(torch.from_numpy(rows), batch.device)
            # Selected as bytes, because index_select lacks kernels for some dtypes.
            raw = as_bytes(batch).view(*batch.shape, batch.itemsize)
            picked = raw.index_select(joint.axis, chosen)
            joined[joint.path] = picked.view(batch.dtype).squeeze(-1)
