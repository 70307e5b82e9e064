"""How a group agrees on a fresh name for its roll calls.

The store outlives a restart, so no fixed key can be trusted. Each rank says hello with a new
nonce, and the group's first rank, the leader, answers under that nonce with the session's name.
"""

import json
import os
import secrets
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from distlog.job.store import Store, peek


class Handshake:
    # Notes of abandonment from before this moment were left by an earlier job or group.
    _stale_until: ClassVar[float] = time.time()

    def __init__(self, store: Store, ranks: list[int], own_rank: int) -> None:
        self._store = store
        self._own_rank = own_rank
        self._leader = ranks[0]
        self._offer = f"offer/{secrets.token_hex(8)}"
        self._greeted = False
        self._answered: set[str] = set()

    def ask(self, deadline: float) -> tuple[str | None, list[Any] | None]:
        """Wait for the session's name, or for the verdict of ranks that gave up."""
        if not self._greeted:
            self._store.append("hello", f"{self._own_rank} {self._offer}\n")
            self._greeted = True
        for _ in _polls(deadline):
            if self._store.check([self._offer]):
                return self._store.get(self._offer).decode(), None
            if abandoned := self._abandoned():
                return None, abandoned
        return None, None

    def answer(self, session: str, until_key: str, deadline: float) -> list[Any] | None:
        """As the leader, answer hellos until a key appears. Returns a verdict of giving up."""
        for _ in _polls(deadline):
            for _, offer in self._hellos():
                if offer not in self._answered:
                    self._store.set(offer, session)
                    self._answered.add(offer)
            if self._store.check([until_key]):
                break
            if abandoned := self._abandoned():
                return abandoned
        return None

    def present(self) -> set[int]:
        """The best guess of a rank that the leader has not answered."""
        return {rank for rank, _ in self._hellos()} - {self._leader}

    def abandon(self, verdict: list[Any]) -> None:
        """Leave a timeout's verdict where late ranks, which know no session, will find it."""
        Handshake._stale_until = now = time.time()
        self._store.set("abandoned", json.dumps([now, _restart_count(), verdict]))
        if self._own_rank == self._leader:
            self._store.delete_key("hello")

    def finish(self) -> None:
        if self._own_rank == self._leader:
            for key in ("hello", "abandoned", *self._answered):
                self._store.delete_key(key)

    def _hellos(self) -> list[tuple[int, str]]:
        lines = (line.partition(" ") for line in peek(self._store, "hello").decode().splitlines())
        return [(int(rank), offer) for rank, _, offer in lines]

    def _abandoned(self) -> list[Any] | None:
        if note := peek(self._store, "abandoned"):
            when, restart_count, verdict = json.loads(note)
            # A note wrongly taken as stale only means waiting out this rank's own timeout.
            if when > Handshake._stale_until and restart_count == _restart_count():
                return list(verdict)
        return None


def _restart_count() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def _polls(deadline: float) -> Iterator[None]:
    pause = 0.0005
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, 0.1)
        yield
