"""Sampling the host and the card, each on a thread that it may block without harm."""

import contextlib
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable

from distlog.job.threads import start_thread
from distlog.logger.health.probes.cards import Card, NoCardError
from distlog.logger.health.probes.episodes import Episodes, OnTrouble
from distlog.logger.health.probes.host import Host

_MOST_SAMPLES = 3600  # a longer window's means are of its end


class _Samples:
    """One thread adds and another takes. There is no lock, so neither can hold the other up."""

    def __init__(self, stale_after: float) -> None:
        self._stale_after = stale_after
        self._new: deque[dict[str, float]] = deque(maxlen=_MOST_SAMPLES)
        self._latest: tuple[float, dict[str, float]] = -math.inf, {}

    def add(self, sample: dict[str, float]) -> None:
        self._latest = time.monotonic(), sample
        self._new.append(sample)

    def take(self) -> dict[str, float]:
        values = defaultdict(list)
        with contextlib.suppress(IndexError):
            while True:
                for key, value in self._new.popleft().items():
                    values[key].append(value)
        when, latest = self._latest
        if time.monotonic() - when > self._stale_after:
            return {}
        return {key: sum(some) / len(some) for key, some in values.items()} or latest


class SystemSampler:
    """`on_trouble(topic, message)` is called on a sampling thread, once for each episode."""

    def __init__(self, *, samples_host: bool, on_trouble: OnTrouble, interval: float = 1.0) -> None:
        self._on_trouble, self._interval = on_trouble, interval
        self._stopped = threading.Event()
        self._host, self._card = (_Samples(stale_after=3 * interval + 1) for _ in range(2))
        self._has_card = False
        if samples_host:
            start_thread("host", self._sample_host)

    def watch_card(self, uuid: str) -> None:
        """Start on the card with torch's `uuid`. Only the first call counts."""
        if not self._has_card:
            self._has_card = True
            start_thread("card", self._sample_card, uuid)

    def take(self) -> dict[str, float]:
        """The means since the last call, or else the latest sample again. It never blocks.

        A source that has stopped answering is left out.
        """
        return self._host.take() | self._card.take()

    def stop(self) -> None:
        """It does not wait for the threads, as a sick card may never let one go."""
        self._stopped.set()

    def _sample_host(self) -> None:
        try:
            host = Host(Episodes(self._on_trouble))
        except ImportError:
            self._on_trouble("psutil", "the host's figures need psutil: pip install psutil")
        else:
            self._repeat(host.sample, self._host)

    def _sample_card(self, uuid: str) -> None:
        with contextlib.suppress(NoCardError):
            self._repeat(Card(uuid, Episodes(self._on_trouble)).sample, self._card)

    def _repeat(self, sample: Callable[[], dict[str, float]], samples: _Samples) -> None:
        while not self._stopped.is_set():
            with contextlib.suppress(OSError):  # such as too many open files, which can pass
                samples.add(sample())
            self._stopped.wait(self._interval)
