"""The notification sink."""

import math
import re
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from distlog.job.checks import require
from distlog.job.notice import notice
from distlog.run import secrets
from distlog.run.records import Alert, Message, Record, Row, RunInfo
from distlog.sinks.background import mute_on_own_threads
from distlog.sinks.ending import Ending
from distlog.sinks.formatting import number, printable
from distlog.sinks.selection import overview, watch_details

NON_FINITE_ROWS = 10
_MOST_KEYS = 20
_ENDINGS = {"lost": "lost a rank", "crash": "crashed", "signal": "was stopped"}
_TROUBLE = {"stall": "has stalled", "spike": "has a spike", "hardware": "has a hardware fault"}
_AUTOMATIC = re.compile(r"(^|/)(time|memory|system|grad_norm|grad_ratio)/")


class Notify:
    """Tells people of a job's start and end, and of trouble, through Apprise. Needs `apprise`.

    `urls` is one Apprise URL or several, such as "mailto://..." or "slack://...". They are masked
    wherever distlog would store or print them. Each kind of trouble sends at most three
    notifications in ten minutes.
    """

    def __init__(self, urls: str | Iterable[str]) -> None:
        require("apprise", "sinks.Notify")
        given = [urls] if isinstance(urls, str) else list(urls)
        if not given or not all(isinstance(url, str) and "://" in url for url in given):
            raise ValueError("sinks.Notify: pass one or more Apprise URLs, such as 'slack://...'")
        self._urls = [u for text in given for u in re.split(r"[\s,]+(?=\w+://)", text.strip())]
        for url in self._urls:
            secrets.remember(url)

    def open(self, info: RunInfo) -> None:
        import apprise

        self._info = info
        self._limit = RateLimit(3, 600, time.monotonic)
        self._streaks: dict[str, tuple[int, int]] = {}  # how many rows, and the last one's step
        self._latest: dict[str, float] = {}
        self._ending = Ending(info.attempt)
        self._failing = False
        # Apprise logs its URLs and requests, and the root logger may lead to a file.
        mute_on_own_threads("apprise")
        self._apprise: Any = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False))
        for place, url in enumerate(self._urls, 1):
            if not self._apprise.add(url):
                notice(f"sinks.Notify: Apprise does not understand URL number {place}")
        start = info.progress().start_step
        self._send(
            "started", f"Attempt {info.attempt}, at step {start}, on {info.world_size} rank(s)."
        )

    def write(self, record: Record) -> None:
        is_cause = self._ending.note(record)
        if isinstance(record, Row):
            self._watch(record)
        elif isinstance(record, Message) and record.level == "critical":
            self._trouble("has a critical message", f"Rank {record.rank}: {record.text}")
        elif isinstance(record, Alert) and record.kind in _TROUBLE:
            self._trouble(_TROUBLE[record.kind], record.message)
        elif isinstance(record, Alert) and is_cause:
            self._trouble(_ENDINGS[record.kind], record.message)

    def close(self) -> None:
        if self._ending.cause is None:
            keys, rest = overview(self._latest, _MOST_KEYS)
            values = "".join(f"\n{key} = {number(self._latest[key])}" for key in keys)
            values += f"\n({rest})" if rest else ""
            self._send("finished", f"At step {self._info.progress().step}.{values}")

    def _watch(self, row: Row) -> None:
        broken, details = [], watch_details(row.values)
        for key, value in row.values.items():
            if key in details:
                continue
            if not _AUTOMATIC.search(key):
                self._latest[key] = value
            # A loss scaler overflows gradients on purpose.
            if math.isfinite(value) or re.search(r"(?<![a-z])grad(ient)?s?(?![a-z])|gradnorm", key):
                self._streaks.pop(key, None)
                continue
            count, step = self._streaks.get(key, (0, None))
            if step == row.step:  # a phase's row again, over more samples
                continue
            self._streaks[key] = count + 1, row.step
            if count + 1 == NON_FINITE_ROWS:
                broken.append(key)
        if broken:
            named, rest = overview(broken, _MOST_KEYS)
            text = ", ".join(named + [f"({rest})"] * bool(rest))
            text += f": {NON_FINITE_ROWS} rows in a row, up to step {row.step}."
            self._trouble("has non-finite values", text)

    def _trouble(self, what: str, body: str) -> None:
        held_back = self._limit.admit(what)
        if held_back is not None:
            self._send(what, body + (f"\n\n{held_back} more were not sent." if held_back else ""))

    def _send(self, what: str, body: str) -> None:
        title = f"{self._info.directory.name} {what}"
        body = printable(secrets.mask_text(f"{body[:8000]}\n\n{self._info.directory}"))
        try:
            sent = bool(self._apprise.notify(title=title, body=body, body_format="text"))
        except Exception:  # its text could hold a URL
            sent = False
        if not sent and not self._failing:
            notice(f"sinks.Notify could not deliver '{title}' to every URL; it will keep trying")
        self._failing = not sent


class RateLimit:
    def __init__(self, count: int, seconds: float, clock: Callable[[], float]) -> None:
        self._count, self._seconds, self._clock = count, seconds, clock
        self._sent: dict[str, deque[float]] = {}
        self._refused: dict[str, int] = {}

    def admit(self, kind: str) -> int | None:
        """None to refuse; otherwise how many of this kind were refused since the last one."""
        sent = self._sent.setdefault(kind, deque(maxlen=self._count))
        if len(sent) == self._count and self._clock() - sent[0] < self._seconds:
            self._refused[kind] = self._refused.get(kind, 0) + 1
            return None
        sent.append(self._clock())
        return self._refused.pop(kind, 0)
