"""The notification sink."""

import math
import re
import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from distlog.job.checks import require
from distlog.job.naming import name_ranks
from distlog.job.notice import notice
from distlog.run import secrets
from distlog.run.keys import is_watch_detail
from distlog.run.records import Alert, Message, Record, Row, RunInfo
from distlog.sinks.background import mute_on_own_threads
from distlog.sinks.ending import ENDINGS, EndingAlerts
from distlog.sinks.formatting import number, printable
from distlog.sinks.selection import overview, own_keys

_NON_FINITE_ROWS = 10
_MOST_KEYS = 20
_MOST_SENT = 3  # of each kind of trouble, in any period
_PERIOD = 600  # seconds
_TROUBLE = {
    "stall": "has stalled",
    "spike": "has a spike",
    "hardware": "has a hardware fault",
    "drift": "has replicas that differ",
    "lost": ENDINGS["lost"],
    "returned": "has a lost rank back",
}
# A loss scaler overflows gradients on purpose.
_GRADIENT = re.compile(r"(?<![a-z])grad(ient)?s?(?![a-z])|gradnorm")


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
        self._sent_at: dict[str, deque[float]] = {}  # the latest few, by kind of trouble
        self._held_back: Counter[str] = Counter()  # since the last of each kind was sent
        self._streaks: dict[str, tuple[int, int]] = {}  # non-finite rows, and the last one's step
        self._latest: dict[str, Row] = {}  # for each key, its row at the highest step
        self._ending = EndingAlerts()
        self._is_failing = False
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
        cause_before = self._ending.cause
        self._ending.note(record)
        if isinstance(record, Row):
            self._watch(record)
        elif isinstance(record, Message) and record.level == "critical":
            self._trouble("has a critical message", f"Rank {record.rank}: {record.text}")
        elif isinstance(record, Alert) and record.kind in _TROUBLE:
            self._trouble(_TROUBLE[record.kind], record.message)
        cause = self._ending.cause
        if cause is not None and cause is not cause_before and cause.kind not in _TROUBLE:
            self._trouble(ENDINGS[cause.kind], cause.message)

    def close(self) -> None:
        if self._ending.cause is not None:
            return
        keys, rest = overview(own_keys(self._latest), _MOST_KEYS)
        lines = [f"At step {self._info.progress().step}."]
        for key in keys:
            row = self._latest[key]
            mark = f" (without {name_ranks(row.missing)})" if row.missing else ""
            lines.append(f"{key} = {number(row.values[key])}{mark}")
        self._send("finished", "\n".join(lines + [f"({rest})"] * bool(rest)))

    def _watch(self, row: Row) -> None:
        broken = []
        for key, value in row.values.items():
            if row.step >= self._latest.get(key, row).step:
                self._latest[key] = row
            if math.isfinite(value):
                self._streaks.pop(key, None)
            elif not _GRADIENT.search(key) and not is_watch_detail(key, row.values):
                count, step = self._streaks.get(key, (0, None))
                if step != row.step:  # else the same row again
                    self._streaks[key] = count + 1, row.step
                    broken += [key] * (count + 1 == _NON_FINITE_ROWS)
        if broken:
            named, rest = overview(broken, _MOST_KEYS)
            text = ", ".join(named + [f"({rest})"] * bool(rest))
            text += f": {_NON_FINITE_ROWS} rows in a row, up to step {row.step}."
            self._trouble("has non-finite values", text)

    def _trouble(self, what: str, body: str) -> None:
        now = time.monotonic()
        sent_at = self._sent_at.setdefault(what, deque(maxlen=_MOST_SENT))
        if len(sent_at) == _MOST_SENT and now - sent_at[0] < _PERIOD:
            self._held_back[what] += 1
            return
        sent_at.append(now)
        if held_back := self._held_back.pop(what, 0):
            body += f"\n\n{held_back} more were not sent."
        self._send(what, body)

    def _send(self, what: str, body: str) -> None:
        title = f"{self._info.directory.name} {what}"
        body = printable(secrets.mask_text(f"{body[:8000]}\n\n{self._info.directory}"))
        try:
            is_sent = bool(self._apprise.notify(title=title, body=body, body_format="text"))
        except Exception:  # its text could hold a URL
            is_sent = False
        if not is_sent and not self._is_failing:
            notice(f"sinks.Notify could not deliver '{title}' to every URL; it will keep trying")
        self._is_failing = not is_sent
