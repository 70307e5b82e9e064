"""Finding the job's own c10d store."""

import contextlib
import os
import socket
import weakref
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from distlog.job import internals
from distlog.job.ranks import has_process_group, launcher_identity

# torch's stubs leave out half of the store's methods, and its acceptance of bytes.
Store: TypeAlias = Any
_NO_VALUE = b"?"


def group_store(group: Any = None) -> Store:
    if (store := internals.group_store(group or dist.group.WORLD)) is None:
        raise RuntimeError(
            f"distlog cannot find the process group's store in torch {torch.__version__}, and "
            "its collectives need it; upgrade distlog"
        )
    return store


def own_connection(store: Store, prefix: str) -> Store:
    """A view of `store` under `prefix`, whose calls do not queue behind other threads' calls."""
    return dist.PrefixStore(prefix, store.clone() if _can_clone(store) else store)


def peek(store: Store, key: str) -> bytes:
    """The value, or b"" if there is none: one round trip, where get() takes two and may block."""
    value = bytes(store.compare_set(key, _NO_VALUE, b""))
    return b"" if value == _NO_VALUE else value


def lives_in_rank_zero(store: Store) -> bool:
    return _is_tcp(store) and not _has_agent_store()


def _is_tcp(store: Store) -> bool:
    return isinstance(_bare(store), dist.TCPStore)


def _can_clone(store: Store) -> bool:
    """Older torch has no clone(), and a FileStore's clone would upset its count of users."""
    return _is_tcp(store) and hasattr(store, "clone")


def _bare(store: Store) -> Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _has_agent_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


class StoreFinder:
    """Finds one store, whether asked before, during or after the process group's life."""

    def __init__(self) -> None:
        self.is_served_here = False
        self._held: Store | None = None
        self._has_connected = False
        self._watched: weakref.finalize[Any, Any] | None = None
        self.look()

    def look(self) -> None:
        """Hold the group's store, if there is one: unreferenced, it would die with the group."""
        if (self._watched and self._watched.alive) or not has_process_group():
            return
        if (store := internals.group_store(dist.group.WORLD)) is None:
            return
        if self._held is None:
            self._held = dist.PrefixStore("distlog", store)
            self.is_served_here = lives_in_rank_zero(store) and dist.get_rank() == 0
        if self.is_served_here and _is_tcp(store) and _bare(store).port == _bare(self._held).port:
            self._watched = weakref.finalize(
                store, self._forget_group, os.getpid(), dist.get_world_size()
            )
            self._watched.atexit = False

    def connect(self, prefix: str, world_size: int, timeout: float) -> Store | None:
        """A connection, or None while the job has no store. May block."""
        if self._agent_serves(world_size):
            # Always torchrun's, so ranks meet whether or not they have a process group yet.
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            return self._new_client(host, port, prefix, timeout)
        if (held := self._find()) is None:
            return None
        if _is_tcp(held):
            self._knock(_bare(held).host, _bare(held).port)
        return own_connection(held, prefix)

    def connect_apart(self, prefix: str, world_size: int, timeout: float) -> Store | None:
        """A connection on which a thread may wait for days and hold up no other. May block.

        It is None for a store that has no connections, such as a FileStore, or cannot clone them.
        """
        if self._agent_serves(world_size) or _can_clone(self._find()):
            return self.connect(prefix, world_size, timeout)
        return None

    def has_store(self, world_size: int) -> bool:
        return self._find() is not None or self._agent_serves(world_size)

    def _agent_serves(self, world_size: int) -> bool:
        """Whether this process is one of torchrun's ranks, and the job is torchrun's job."""
        if not (_has_agent_store() and os.environ.get("WORLD_SIZE") == str(world_size)):
            return False
        if launcher_identity() is not None:
            return True
        # Behind a wrapper that has claimed its seat, a rank is known by the group that it joined.
        held = self._find()
        return _is_tcp(held) and str(_bare(held).port) == os.environ.get("MASTER_PORT")

    def _find(self) -> Store | None:
        if self._held is None:
            self.look()
        return self._held

    def _new_client(self, host: str, port: int, prefix: str, timeout: float) -> Store:
        self._knock(host, port)
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=max(timeout, 30)))
        return dist.PrefixStore(f"distlog/{prefix}", store)

    def _knock(self, host: str, port: int) -> None:
        """Raises quietly for a store that has gone, where torch would retry aloud for minutes."""
        if self._has_connected:
            socket.create_connection((host, port), timeout=5).close()
        self._has_connected = True

    def release(self) -> None:
        if self._watched:
            self._watched.detach()
        self._held, self.is_served_here = None, False

    def _forget_group(self, pid: int, size: int) -> None:
        """Runs inside `destroy_process_group()`, which would have ended a store that is not held.

        A second group on the same port shares this server, and must not find the first one's keys.
        """
        store = _bare(self._held)
        if store is not None and pid == os.getpid():
            with contextlib.suppress(RuntimeError):
                for key in _group_keys(store, size):
                    store.delete_key(key)


def _group_keys(store: Store, size: int) -> list[str]:
    if hasattr(store, "list_keys"):
        return [
            k for k in store.list_keys() if k.startswith("default_pg/") and "/distlog/" not in k
        ]
    # An older torch cannot list keys. These are where gloo and NCCL meet for the first groups.
    groups = ["0", *(f"0//{number}" for number in range(1, 9))]
    places = [f"default_pg/{group}//{device}//" for group in groups for device in ("cpu", "cuda")]
    names = ["0", *(f"0/{form}{rank}" for form in ("", "rank_") for rank in range(size))]
    return [place + name for place in places for name in names]
