"""stderr, which can block like any other output."""

from distlog.job.notice import notice
from distlog.logger.output_queue import OutputQueue
from distlog.run.records import Message


class Stderr:
    """For the dispatcher. Its thread starts with the first line, which most jobs never have."""

    def __init__(self) -> None:
        self._queue: OutputQueue | None = None

    def say(self, text: str) -> None:
        self._queue = self._queue or OutputQueue("stderr", _Printer(), lambda *failure: None)
        self._queue.put([Message(0, 0, "warning", text)])

    def close(self, seconds: float) -> None:
        if self._queue:
            self._queue.close()
            self._queue.join(seconds)


class _Printer:
    def open(self, info: None) -> None:
        pass

    def write(self, message: Message) -> None:
        notice(message.text)

    def close(self) -> None:
        pass
