"""Writing for attached ranks whose writer never came.

Any of a job's ranks may call `attach`, and none can know whether the lowest will. So a rank that is
about to close unheard takes the writer's place. It records nothing there: its values come through
the store like any other rank's, and are merged with theirs.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable

from distlog.logger.ending.ending import Ending
from distlog.logger.record.intake import Intake
from distlog.logger.send import mailbox
from distlog.logger.send.link import Connections, RunningClock
from distlog.logger.send.outbox import Outbox
from distlog.logger.write.writer import Writer
from distlog.media.draft import Files

_PAUSE = 0.005


@dataclasses.dataclass
class StandIn:
    rank: int
    outbox: Outbox
    connections: Connections
    start_writer: Callable[[Intake, RunningClock, Callable[[Files], None]], Writer]

    def serve(self, ending: Ending) -> None:
        """For a thread of its own, while the rank closes. May block on the store or the disk."""
        while self._is_unheard() and ending.may_wait_for_device():
            time.sleep(_PAUSE)
        if not (self._is_unheard() and self._claim()):
            return
        intake, clock = Intake(lambda: 0), RunningClock()
        intake.rank = self.rank
        writer: Writer = self.start_writer(intake, clock, lambda files: writer.send_files(files))

        def drain() -> None:
            for item in intake.take():
                writer.send(item)

        # The ranks that are left are all closing, so none is asked to cut its values short.
        ending = dataclasses.replace(ending, cause=None, device_patience=ending.patience)
        while ending.may_wait() and not writer.is_settled(ending, clock.advance()):
            intake.sleep(_PAUSE)
            writer.advance(mailbox.Position(), clock.now)
            drain()
            writer.flush()
        writer.close(ending, drain)

    def _is_unheard(self) -> bool:
        return self.outbox.welcome is None and self.outbox.link.failure is None

    def _claim(self) -> bool:
        """Fails if a writer has been there, whose rows these ranks' shares must not hide."""
        own = f"rank {self.rank}".encode()
        with contextlib.suppress(OSError, RuntimeError):
            if (store := self.connections.ordinary()) is not None:
                return bytes(store.compare_set(mailbox.WELCOME_KEY, b"", own)) == own
        return False
