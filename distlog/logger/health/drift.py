"""The writer's half of `check_replicas`: comparing fingerprints that should be equal. Pure."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from distlog.logger.health.fingerprints import Fingerprints, Section

PATIENCE = 10.0  # seconds for which a check waits for more ranks, who may settle who is odd
_MOST_BYTES = 2**26
_BYTES_FOR_EACH = 500  # what a section, a rank or a check takes beside its data, generously
_MOST_DRIFTS = 10
_NAMES_SHOWN = 3


class Drift(NamedTuple):
    step: int
    ranks: list[int]  # those that differ from most of their replicas, or all where it is a tie
    names: list[str]
    has_majority: bool
    has_mesh: bool

    def message(self, where: Callable[[list[int]], str]) -> str:
        names = ", ".join(map(repr, self.names[:_NAMES_SHOWN]))
        if len(self.names) > _NAMES_SHOWN:
            names += f" and {len(self.names) - _NAMES_SHOWN:,} more"
        if self.has_majority:
            verb = "differs from its" if len(self.ranks) == 1 else "differ from their"
            return f"at step {self.step}, {where(self.ranks)} {verb} replicas in {names}"
        text = f"at step {self.step}, {where(self.ranks)} should be replicas but differ in {names}"
        hint = "; if they hold different parts of the model, pass mesh= to the Logger"
        return text if self.has_mesh else text + hint


@dataclass
class _Check:
    """What has arrived for one call."""

    step: int
    has_mesh: bool
    due: float | None = None  # when to compare, if something has come since it was last compared
    size: int = _BYTES_FOR_EACH
    parts: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of the model, by rank
    # Replicas mostly agree, so equal sections are kept once, with the ranks that sent them.
    senders: dict[Section, list[int]] = field(default_factory=dict)


class DriftDetector:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._checks: dict[tuple[int, int], _Check] = {}  # by step and call, the oldest first
        self._size = 0
        self._dues: deque[tuple[float, tuple[int, int]]] = deque()  # with the checks' keys
        self._reported: list[set[str]] = []  # the names in each drift so far

    def add(self, rank: int, sent: Fingerprints, now: float) -> list[Drift]:
        key = sent.step, sent.call
        drifts = []
        if key in self._checks and rank in self._checks[key].parts:  # the count has gone back
            drifts += self._retire(key)
        if key not in self._checks:
            self._checks[key] = _Check(sent.step, sent.has_mesh)
            self._size += _BYTES_FOR_EACH
        check = self._checks[key]
        check.parts[rank] = sent.part
        if check.due is None:
            check.due = now + PATIENCE
            self._dues.append((check.due, key))
        size = _BYTES_FOR_EACH
        for section in sent.sections:
            if section not in check.senders:
                size += _BYTES_FOR_EACH + len(section.packed_names) + len(section.digests)
            check.senders.setdefault(section, []).append(rank)
        check.size += size
        self._size += size
        if len(check.parts) == self._world_size:
            drifts += self._retire(key)
        while self._size > _MOST_BYTES and len(self._checks) > 1:
            drifts += self._retire(next(iter(self._checks)))
        return drifts

    def overdue(self, now: float) -> list[Drift]:
        """Compares the ranks that have come, for checks that still lack some. Infinity is all."""
        drifts = []
        while self._dues and self._dues[0][0] <= now:
            due, key = self._dues.popleft()
            if (check := self._checks.get(key)) and check.due == due:
                drifts += self._judge(check)
        return drifts

    def _retire(self, key: tuple[int, int]) -> list[Drift]:
        check = self._checks.pop(key)
        self._size -= check.size
        return [] if check.due is None else self._judge(check)

    def _judge(self, check: _Check) -> list[Drift]:
        """Values that have drifted stay apart and soon take others along, which is no news."""
        check.due = None
        if len(self._reported) == _MOST_DRIFTS or (drift := _compare(check)) is None:
            return []
        for names in self._reported:
            if not names.isdisjoint(drift.names):
                names.update(drift.names)
                return []
        self._reported.append(set(drift.names))
        return [drift]


def _compare(check: _Check) -> Drift | None:
    names: dict[str, None] = {}
    odd: set[int] = set()
    ties: list[set[int]] = []
    for senders in _replica_groups(check):
        if len(senders) > 1 and (differing := _differing_names(senders)):
            names.update(dict.fromkeys(differing))
            most, *others = sorted(_camps(senders, differing), key=len, reverse=True)
            if len(most) > len(others[0]):
                odd.update(*others)
            else:
                ties.append(set(most).union(*others))
    if not names:
        return None
    # A rank that is outvoted on one value also explains a tie that it is part of.
    unexplained = [tie for tie in ties if tie.isdisjoint(odd)]
    ranks = sorted(odd.union(*unexplained))
    return Drift(check.step, ranks, list(names), not unexplained, check.has_mesh)


def _replica_groups(check: _Check) -> Iterable[dict[Section, list[int]]]:
    """What was sent by each set of ranks that should hold the same bits."""
    groups: dict[object, dict[Section, list[int]]] = defaultdict(lambda: defaultdict(list))
    for section, ranks in check.senders.items():
        holders = section.holders
        if holders.first is None:
            for rank in ranks:
                groups[check.parts[rank], holders][section].append(rank)
        elif check.has_mesh and holders.first in check.parts:
            # The job's mesh may repeat the DTensor's, as DDP does around tensor parallelism.
            groups[check.parts[holders.first], holders.shard, holders.on_host][section] = ranks
        else:
            groups[holders][section] = ranks
    return groups.values()


def _by_layout(
    sections: Iterable[Section],
) -> Iterator[tuple[list[str], list[Section], np.ndarray]]:
    """The sections that have the same names, and their digests with a row for each section."""
    alike: dict[bytes, list[Section]] = defaultdict(list)
    for section in sections:
        alike[section.packed_names].append(section)
    for own in alike.values():
        digests = np.frombuffer(b"".join(section.digests for section in own), np.uint64)
        yield own[0].names(), own, digests.reshape(len(own), -1)


def _differing_names(senders: dict[Section, list[int]]) -> list[str]:
    """A name that only some of the ranks have is compared among those."""
    seen: dict[str, int] = {}
    differing: dict[str, None] = {}
    for names, _, digests in _by_layout(senders):
        varies = (digests != digests[0]).any(axis=0).tolist()
        for name, digest, does_vary in zip(names, digests[0].tolist(), varies, strict=True):
            if does_vary or seen.setdefault(name, digest) != digest:
                differing[name] = None
    return list(differing)


def _camps(senders: dict[Section, list[int]], differing: list[str]) -> Iterable[list[int]]:
    """The ranks that have any of those names, grouped by what they hold under them."""
    camps: dict[tuple[int, bytes], list[int]] = defaultdict(list)
    wanted = set(differing)
    for names, sections, digests in _by_layout(senders):
        columns = [column for column, name in enumerate(names) if name in wanted]
        columns.sort(key=names.__getitem__)
        held = hash(tuple(names[column] for column in columns))
        for section, row in zip(sections, digests[:, columns], strict=True):
            if columns:
                camps[held, row.tobytes()] += senders[section]
    return camps.values()
