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

    status: str
    deadline: float
    patience: float  # until when to wait for encoders and other ranks
    device_patience: float  # earlier, so that what the device did finish can still be sent
    cause: str | None = None  # completes "rank 3 ..."
    signal: str | None = None  # its name, such as "SIGTERM"
    is_sealed: bool = False
    losses: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, error: BaseException | None, timeout: float) -> "Ending":
        if isinstance(error, SystemExit) and error.code not in (None, 0):
            # mp.spawn turns an exception into an exit, after noting it for the parent.
            error = error.__context__ or error
        elif error is None or isinstance(error, SystemExit | GeneratorExit):
            return cls._within("finished", timeout, timeout - min(timeout / 3, 5), None)
        seconds = min(timeout, QUICKLY)
        if isinstance(error, KeyboardInterrupt):
            return cls.by_signal(SIGINT, seconds)
        trace = "".join(traceback.format_exception(error))
        return cls._within("crashed", seconds, seconds * 0.6, f"raised {describe(error)}\n{trace}")

    @classmethod
    def by_signal(cls, number: int, seconds: float) -> "Ending":
        status = "interrupted" if number == SIGINT else "terminated"
        name = Signals(number).name
        ending = cls._within(status, seconds, seconds / 2, f"got {name}")
        ending.signal = name
        return ending

    @classmethod
    def _within(cls, status: str, seconds: float, patience: float, cause: str | None) -> "Ending":
        now, cause = time.monotonic(), cause and f"on {socket.gethostname()} {cause}"
        for_device = patience - min(patience / 2, 2)
        return cls(status, now + seconds, now + patience, now + for_device, cause)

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
