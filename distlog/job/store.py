"""Finding the job's own c10d store."""

import os
from datetime import timedelta
from typing import Any, TypeAlias

import torch.distributed as dist

from distlog.job.ranks import has_process_group

# torch's stubs leave out half of the store's methods, and its acceptance of bytes.
Store: TypeAlias = Any
_NO_VALUE = b"?"


def group_store(group: Any = None) -> Store:
    group = group or dist.group.WORLD
    return dist.distributed_c10d._get_process_group_store(group)


def own_connection(store: Store, prefix: str) -> Store:
    """A view of `store` under `prefix`, whose calls do not queue behind other threads' calls."""
    # Older torch has no clone(), and a FileStore's clone would upset its count of users.
    if _is_tcp(store) and hasattr(store, "clone"):
        store = store.clone()
    return dist.PrefixStore(prefix, store)


def peek(store: Store, key: str) -> bytes:
    """The value, or b"" if there is none: one round trip, where get() takes two and may block."""
    value = bytes(store.compare_set(key, _NO_VALUE, b""))
    return b"" if value == _NO_VALUE else value


def lives_in_rank_zero(store: Store) -> bool:
    return _is_tcp(store) and not _has_agent_store()


def _is_tcp(store: Store) -> bool:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return isinstance(store, dist.TCPStore)


def _has_agent_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


class StoreFinder:
    """Finds one store, whether asked before, during or after the process group's life."""

    def __init__(self) -> None:
        self._held: Store | None = None
        self.look()

    def look(self) -> None:
        """Hold the group's store, if there is one: unreferenced, it would die with the group."""
        if self._held is None and has_process_group():
            self._held = group_store()

    def connect(self, prefix: str, world_size: int, timeout: float) -> Store | None:
        """A new connection, or None while the job has no store. May block."""
        env = os.environ
        if _has_agent_store() and env.get("WORLD_SIZE") == str(world_size):
            # Always torchrun's, so ranks meet whether or not they have a process group yet.
            host, port = env["MASTER_ADDR"], int(env["MASTER_PORT"])
            wait = timedelta(seconds=max(timeout, 30))
            return dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=wait))
        self.look()
        return None if self._held is None else own_connection(self._held, prefix)

    def release(self) -> None:
        self._held = None
