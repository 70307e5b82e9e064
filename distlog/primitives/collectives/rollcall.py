"""The roll call that opens every collective.

Each rank posts a card in the store, saying which call it is in and what it holds. The last to
arrive reads all cards and publishes one verdict. A rank that runs out of time publishes one too,
and `compare_set` keeps the first, so all ranks act on the same verdict. The process group is
touched only after an agreement, since a mismatch there aborts the process or breaks the group.
"""

import contextlib
import hashlib
import json
import secrets
import time
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from distlog.job.checks import positive_number
from distlog.job.errors import RankMismatchError, RankTimeoutError
from distlog.job.internals import group_timeout
from distlog.job.naming import name_ranks
from distlog.job.notice import describe, notice
from distlog.job.ranks import has_process_group, world_size
from distlog.job.store import Store, group_store, lives_in_rank_zero, own_connection, peek
from distlog.primitives.collectives.handshake import Handshake

WARN_AFTER = 60.0
LARGEST_CARD = 7 * 2**20  # the store drops a client that sends more than 8 MiB

T = TypeVar("T", bound=Hashable)
Group: TypeAlias = dist.ProcessGroup | DeviceMesh | None
# From every rank's card, by global rank in the group's order, to what all ranks are told.
Decide: TypeAlias = Callable[[dict[int, Any]], Any]


class NotAGroupError(TypeError, ValueError):
    """Also a ValueError, which is what callers have had to catch for a wrong `group`."""


def process_group(group: Group, call: str, argument: str = "group") -> dist.ProcessGroup | None:
    """The process group that the caller means. None stays None, and means the whole job."""
    if group is None or isinstance(group, dist.ProcessGroup):
        return group
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise NotAGroupError(
                f"{call}: {argument} is a mesh of shape {tuple(group.shape)} with the dimensions "
                f"{group.mesh_dim_names}; pass one of them, as mesh[name]"
            )
        if group.get_coordinate() is not None:
            return group.get_group()
    elif not (isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER):
        raise NotAGroupError(
            f"{call}: {argument} is a {type(group).__name__}, not a process group or a 1-D mesh; "
            "pass what torch.distributed.new_group(ranks) returns, or mesh[name]"
        )
    raise ValueError(
        f"{call}: rank {dist.get_rank()} is not a member of this group; "
        "call it only on the ranks that are"
    )


def members(group: Group, call: str) -> list[int]:
    """The group's global ranks."""
    group = process_group(group, call)
    if has_process_group():
        return dist.get_process_group_ranks(group or dist.group.WORLD)
    if (size := world_size()) > 1:
        raise RuntimeError(
            f"{call}: this job has {size} ranks but no process group; "
            "call torch.distributed.init_process_group() or fabric.launch() first"
        )
    return [0]


def agree(
    call: str, describe_own: Callable[[], Any], decide: Decide, group: Group, timeout: float | None
) -> Any:
    """Post `describe_own()`, and return what `decide` made of all ranks' cards. Both are JSON.

    An error in `describe_own` is posted too, so that the other ranks do not wait for this one.
    """
    ranks = members(group, call)
    if len(ranks) == 1:
        if timeout is not None:
            positive_number("timeout", timeout)
        return decide({ranks[0]: describe_own()})
    group = process_group(group, call) or dist.group.WORLD
    assert group is not None
    if group not in _roll_calls:
        # Up to torch 2.9, the sibling groups that split_group makes share one store prefix.
        name = hashlib.blake2b(str(ranks).encode(), digest_size=8).hexdigest()
        store = own_connection(group_store(group), f"distlog/rollcall/{name}")
        host = 0 if lives_in_rank_zero(store) else None
        _roll_calls[group] = RollCall(store, ranks, dist.get_rank(), group_timeout(group), host)
    roll_call = _roll_calls[group]
    own_error = None
    seconds = None
    try:
        seconds = None if timeout is None else positive_number("timeout", timeout)
        card = json.dumps([call, None, describe_own()])
        if len(card) > LARGEST_CARD:
            raise ValueError(f"{call}: too many keys for one call; split it")
    except Exception as error:
        own_error = error
        card = json.dumps([call, describe(error), None])
    kind, content = roll_call.attend(call, card, decide, seconds)
    if kind == "agreed":
        return content
    if kind == "refused" and own_error is not None:
        raise own_error
    raise (ValueError if kind == "invalid" else RankMismatchError)(content) from own_error


def contrast(held: Iterable[tuple[int, T]], say: Callable[[T], str] = str) -> str | None:
    """None when all ranks hold the same; else, say, '3 on ranks 0-2 but 4 on rank 3'."""
    holders: dict[T, list[int]] = {}
    for rank, thing in held:
        holders.setdefault(thing, []).append(rank)
    if len(holders) < 2:
        return None
    parts = [f"{say(thing)} on {name_ranks(ranks)}" for thing, ranks in list(holders.items())[:6]]
    return f"{parts[0]} but {' and '.join(parts[1:])}"


def require_same(
    held: Iterable[tuple[int, Hashable]], what: str, fix: str = "pass the same on all ranks"
) -> None:
    """Raise if ranks differ. `what` begins the message, as in "gather: dim is"."""
    if differing := contrast(held):
        raise RankMismatchError(f"{what} {differing}; {fix}")


class RollCall:
    """One group's roll calls, as seen from one rank."""

    def __init__(
        self, store: Store, ranks: list[int], own_rank: int, timeout: float, host: int | None
    ) -> None:
        """`host` is the rank whose process serves the store, if any does."""
        self._store = store
        self._ranks = ranks
        self._own_rank = own_rank
        self._default_timeout = timeout
        self._handshake = Handshake(store, ranks, own_rank)
        self._session = secrets.token_hex(8) if own_rank == ranks[0] else None
        self._host = host if host in ranks else None
        self._number = 0
        self._is_in_call = False
        self._failure: tuple[str, list[int]] | None = None

    def attend(self, call: str, card: str, decide: Decide, timeout: float | None) -> list[Any]:
        if self._failure is not None:
            message, missing = self._failure
            raise RankTimeoutError(f"{call}: an earlier call timed out ({message})", missing)
        if self._is_in_call:
            raise RuntimeError(
                f"{call}: an earlier collective on this group was interrupted, or is still running "
                "on another thread, so this rank is out of step with the others"
            )
        self._is_in_call = True
        verdict = self._reach_verdict(call, card, decide, timeout or self._default_timeout)
        if self._host is not None and verdict[0] != "timeout":
            self._leave_together()
        self._is_in_call = False
        if verdict[0] == "timeout":
            if self._number == 0:
                self._handshake.abandon(verdict)
            self._failure = verdict[1], verdict[2]
            raise RankTimeoutError(*self._failure)
        if self._number == 0:
            self._handshake.finish()
        self._number += 1
        return verdict

    def _reach_verdict(self, call: str, card: str, decide: Decide, timeout: float) -> list[Any]:
        began = time.monotonic()
        posted = False
        for limit in (WARN_AFTER, timeout) if timeout > WARN_AFTER else (timeout,):
            if self._session is None:
                self._session, abandoned = self._handshake.ask(began + limit)
                if abandoned:
                    return abandoned
            if self._session is not None:
                if not posted and self._post(card):
                    return self._publish(_judge(self._cards(), self._ranks, decide))
                posted = True
                if verdict := self._await_verdict(began + limit):
                    return verdict
            present = self._cards() if posted else self._handshake.present()
            missing = [rank for rank in self._ranks if rank not in present]
            if not missing:  # the last rank has come, but has not published yet
                return self._publish(_judge(self._cards(), self._ranks, decide))
            if limit < timeout:
                notice(
                    f"{call}: rank {self._own_rank} has waited {limit:g} s for "
                    f"{name_ranks(missing)}; every rank of the group must make this call"
                )
        message = (
            f"{call}: {name_ranks(missing)} did not come within {timeout:g} s; "
            "every rank of the group must make this call"
        )
        verdict = ["timeout", message, missing]
        return self._publish(verdict) if posted else verdict

    def _leave_together(self) -> None:
        """The store ends with its host, which therefore waits until all have read the verdict."""
        if self._own_rank == self._host:
            with contextlib.suppress(RuntimeError):
                self._store.wait([self._key("read")], timedelta(seconds=10))
            self._store.delete_key(self._key("read"))
        elif self._store.add(f"{self._session}/readers", 1) % (len(self._ranks) - 1) == 0:
            self._store.set(self._key("read"), b"")

    def _key(self, what: str, calls_ago: int = 0) -> str:
        return f"{self._session}/{self._number - calls_ago}/{what}"

    def _cards_key(self, calls_ago: int = 0) -> str:
        return f"{self._session}/cards/{(self._number - calls_ago) % 4}"

    def _post(self, card: str) -> bool:
        """Say whether this rank was the last to arrive."""
        self._store.append(self._cards_key(), f"{self._own_rank} {card}\n")
        arrivals = self._store.add(f"{self._session}/arrivals", 1) - self._number * len(self._ranks)
        if arrivals == 1 and self._number >= 2:
            # Every rank reached the previous call, so it is done with the one before. The first
            # to arrive tidies up because it has to wait anyway.
            self._store.set(self._cards_key(2), b"")  # unlike deleting, this awaits no reply
            self._store.delete_key(self._key("verdict", 2))
        return bool(arrivals == len(self._ranks))

    def _cards(self) -> dict[int, bytes]:
        lines = peek(self._store, self._cards_key()).splitlines()
        return {int(rank): card for rank, _, card in (line.partition(b" ") for line in lines)}

    def _publish(self, verdict: list[Any]) -> list[Any]:
        packed = _pack(verdict)
        if len(packed) > LARGEST_CARD:
            packed = _pack(["invalid", "too many keys over all ranks for one call; split it"])
        return _unpack(self._store.compare_set(self._key("verdict"), b"", packed))

    def _await_verdict(self, deadline: float) -> list[Any] | None:
        key = self._key("verdict")
        if self._number == 0 and self._own_rank == self._ranks[0]:
            assert self._session is not None
            if abandoned := self._handshake.answer(self._session, key, deadline):
                return self._publish(abandoned)
            if not self._store.check([key]):
                return None
        else:
            try:
                self._store.wait([key], timedelta(seconds=max(deadline - time.monotonic(), 0.001)))
            except RuntimeError:
                if time.monotonic() < deadline - 0.05:  # not a timeout: the store has gone
                    raise
                return None
        return _unpack(peek(self._store, key))


def _judge(posted: dict[int, bytes], ranks: list[int], decide: Decide) -> list[Any]:
    parsed = {card: json.loads(card) for card in set(posted.values())}
    cards = {rank: parsed[posted[rank]] for rank in ranks}
    if calls := contrast((rank, card[0]) for rank, card in cards.items()):
        return ["mismatch", f"ranks are in different calls: {calls}; keep them in the same order"]
    call = cards[ranks[0]][0]
    if errors := contrast(((r, card[1]) for r, card in cards.items()), _say_error):
        return ["mismatch", f"{call}: {errors}"]
    if refusal := cards[ranks[0]][1]:
        return ["refused", refusal]
    try:
        return ["agreed", decide({rank: card[2] for rank, card in cards.items()})]
    except RankMismatchError as error:
        return ["mismatch", str(error)]
    except Exception as error:  # whatever it is, the other ranks must hear of it
        return ["invalid", str(error)]


def _say_error(error: str | None) -> str:
    return f"[{error}]" if error else "valid input"


def _pack(verdict: list[Any]) -> bytes:
    text = json.dumps(verdict).encode()
    return zlib.compress(text, 1) if len(text) > 16_384 else text


def _unpack(packed: bytes) -> list[Any]:
    return list(json.loads(packed if packed.startswith(b"[") else zlib.decompress(packed)))


_roll_calls: weakref.WeakKeyDictionary[dist.ProcessGroup, RollCall] = weakref.WeakKeyDictionary()
