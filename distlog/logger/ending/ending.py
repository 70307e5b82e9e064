"""Why a Logger closes, and by when."""

import dataclasses
import socket
import time
import traceback
from signal import SIGINT, Signals

from distlog.job.notice import describe

# Leaves the rest of the promised five seconds for Python itself to exit.
QUICKLY = 3.2


@dataclasses.dataclass
class Ending:
    """A signal may bring the times forward while the Logger is closing."""

    status: str  # as run.json will have it
    deadline: float  # like the next two, a time.monotonic()
    patience: float  # until when to wait for encoders and other ranks
    device_patience: float  # earlier, so that what the device did finish can still be sent
    cause: str | None = None  # completes "rank 3 ..."
    signal: str | None = None  # its name, such as "SIGTERM"
    is_sealed: bool = False  # the last window has been handed over
    losses: list[str] = dataclasses.field(default_factory=list)  # a phrase for each

    @classmethod
    def of(cls, error: BaseException | None, timeout: float) -> "Ending":
        if isinstance(error, SystemExit) and error.code not in (None, 0):
            # mp.spawn turns an exception into an exit, after noting it for the parent.
            error = error.__context__ or error
        elif error is None or isinstance(error, SystemExit | GeneratorExit):
            return cls._within("finished", timeout, patience=timeout - min(timeout / 3, 5))
        seconds = min(timeout, QUICKLY)
        if isinstance(error, KeyboardInterrupt):
            return cls.by_signal(SIGINT, seconds)
        ending = cls._within("crashed", seconds, patience=seconds * 0.6)
        trace = "".join(traceback.format_exception(error))
        ending.cause = f"on {socket.gethostname()} raised {describe(error)}\n{trace}"
        return ending

    @classmethod
    def by_signal(cls, number: int, seconds: float) -> "Ending":
        status = "interrupted" if number == SIGINT else "terminated"
        ending = cls._within(status, seconds, patience=seconds / 2)
        ending.signal = Signals(number).name
        ending.cause = f"on {socket.gethostname()} got {ending.signal}"
        return ending

    @classmethod
    def _within(cls, status: str, seconds: float, patience: float) -> "Ending":
        now = time.monotonic()
        device_patience = patience - min(patience / 2, 2)
        return cls(status, now + seconds, now + patience, now + device_patience)

    def bring_forward(self, other: "Ending") -> None:
        self.deadline = min(self.deadline, other.deadline)
        self.patience = min(self.patience, other.patience)
        self.device_patience = min(self.device_patience, other.device_patience)

    def time_left(self) -> float:
        return self.deadline - time.monotonic()

    def may_wait(self) -> bool:
        return time.monotonic() < self.patience

    def may_wait_for_device(self) -> bool:
        return time.monotonic() < self.device_patience
