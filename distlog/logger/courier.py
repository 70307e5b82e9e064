"""The thread that carries everything a rank records to its route."""

import dataclasses
import socket
import time
from collections.abc import Callable

from distlog.device.memory import peak_memory
from distlog.job.notice import describe, notice
from distlog.job.threads import start_thread
from distlog.logger import wire
from distlog.logger.endings import Ending
from distlog.logger.health.stalls import StackSampler, main_thread_stack
from distlog.logger.options import Options
from distlog.logger.rank_log import RankLog
from distlog.logger.recorder import Recorder
from distlog.logger.routes.mailbox import TICK
from distlog.logger.routes.route import Route
from distlog.logger.window import Window
from distlog.logger.worker import Worker
from distlog.recording.intake import Intake
from distlog.run.codec import LEVELS
from distlog.run.records import Alert, Message
from distlog.run.secrets import mask_text


class Courier:
    """Never blocks on a disk, a sink, the store or the device, so it can always end on time."""

    def __init__(
        self,
        options: Options,
        post: Intake,
        recorder: Recorder,
        route: Route,
        rank_log: RankLog,
        is_writer: bool,
        is_encoding: Callable[[], bool],
    ) -> None:
        self._options, self._post, self._recorder, self._route = options, post, recorder, route
        self._is_encoding = is_encoding
        self._least_level = LEVELS["info" if is_writer else "warning"]
        self._log = Worker("log file", rank_log, None, self._log_failed)
        self._sampler = StackSampler(options.stall_after or float("inf"), time.monotonic())
        self._ending: Ending | None = None
        post.is_served = True
        self._thread = start_thread("courier", self._run)

    def end(self, ending: Ending) -> None:
        self._ending = ending
        self._post.wake.set()

    def join(self, ending: Ending) -> None:
        while self._thread.is_alive() and ending.time_left() > -0.2:
            self._thread.join(0.02)

    def _run(self) -> None:
        self._route.send(wire.pack(wire.Hello(socket.gethostname())), must_arrive=False)
        self._round(0)
        while self._ending is None:
            self._round(TICK)
        ending = self._ending
        while ending.may_wait() and (not ending.is_sealed or self._is_encoding()):
            self._round(0.005)
        self._round(0)
        while not self._route.is_settled(time.monotonic()) and ending.may_wait():
            self._round(0.005)
        while ending.may_wait() and self._is_encoding():  # the other ranks' last media
            self._round(0.005)
        self._round(0)
        self._close(ending)

    def _round(self, pause: float) -> None:
        if self._post.wake.wait(pause):
            self._post.wake.clear()
        try:
            position = self._recorder.position()  # first: it vouches for what is posted already
            self._drain()
            now = time.monotonic()
            if self._sampler.is_due(position.calls, now):
                stack = wire.Stack(self._recorder.count, mask_text(main_thread_stack()))
                self._route.send(wire.pack(stack), must_arrive=False)
            self._route.advance(position, now)
        except Exception as error:  # a fault in distlog itself must not end the logging too
            if self._post.is_new(("internal", type(error).__name__)):
                notice(f"internal error, please report it: {describe(error)}")

    def _drain(self) -> None:
        items, for_log, host_peak = self._post.items, [], 0
        for _ in range(len(items)):
            item = items.popleft()
            if isinstance(item, Window):
                if item.is_on_host and item.steps:  # no other window reports it
                    host_peak = host_peak or peak_memory("cpu")
                for name, entries in item.by_row(self._options.peak_flops, host_peak):
                    self._route.send(wire.pack_window(name, item.start, entries))
                continue
            if isinstance(item, Message):
                item = dataclasses.replace(item, rank=self._post.rank)
            if isinstance(item, Message | Alert):
                for_log.append(item)
            if not isinstance(item, Message) or LEVELS[item.level] >= self._least_level:
                self._route.send_record(item)
        if for_log:
            self._log.put(for_log)

    def _close(self, ending: Ending) -> None:
        self._post.is_served = False
        losses = self._route.close(ending, self._drain) + ending.losses
        if self._post.dropped:
            losses.append(f"{self._post.dropped:,} media item(s) or message(s)")
        if self._is_encoding():
            losses.append("media that was still being encoded")
        if losses:
            text = f"rank {self._post.rank} closed without delivering {'; '.join(losses)}"
            notice(text)
            self._log.put([Message(self._recorder.count, 0, "warning", text, time.time())])
        self._log.close()
        self._log.join(max(ending.time_left(), 0.1))

    def _log_failed(self, worker: Worker, error: Exception) -> None:
        if isinstance(error, OSError):
            self._post.disk_alert(worker.sink.path.parent.parent, error)
