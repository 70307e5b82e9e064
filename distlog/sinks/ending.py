"""How a job ends, as far as a sink can tell from its records."""

from distlog.run.records import Alert, Record, Row

ENDINGS = ("lost", "crash", "signal")
# Rows and alerts of one ending arrive mixed, but not this many seconds apart.
_ONE_ENDING = 60.0


class Ending:
    """`cause` is "lost", "crash" or "signal", or None while the job may yet finish."""

    def __init__(self, attempt: int) -> None:
        self.cause: str | None = None
        self._alerts: dict[str, Alert] = {}  # the first of each kind in the present ending
        self._signalled: set[int] = set()
        self._step, self._attempt = 0, attempt
        self._attempt_began = 0.0

    def note(self, record: Record) -> bool:
        """True for an alert that names a cause, and is not the echo of an earlier one."""
        if isinstance(record, Row) and record.phase is None:
            self._note_training(record)
        if not (isinstance(record, Alert) and record.kind in ENDINGS):
            return False
        if record.time < self._attempt_began:  # an earlier attempt's, replayed in step order
            return False
        if record.kind == "signal" and self.cause is None and self._signalled & set(record.ranks):
            self._forget()  # a second interruption, after the script went on from the first
        if record.kind == "signal":
            is_cause = not self._alerts
            self._signalled.update(record.ranks)
        else:
            is_cause = record.kind == "lost" or not self._alerts.keys() & {"lost", "crash"}
        self._alerts.setdefault(record.kind, record)
        self._step = max(self._step, record.step)
        if self.cause in (None, "signal"):
            self.cause = record.kind
        return is_cause

    def _note_training(self, row: Row) -> None:
        if row.attempt > self._attempt:  # an export replays every attempt
            self._attempt, self._attempt_began, self.cause = row.attempt, row.time, None
            self._forget()
        elif self._alerts and row.step > self._step:
            if self.cause == "signal" and "SIGINT" in self._alerts["signal"].message:
                self.cause = None  # the script caught it, and trains on
            if row.time > max(alert.time for alert in self._alerts.values()) + _ONE_ENDING:
                self._forget()

    def _forget(self) -> None:
        self._alerts.clear()
        self._signalled.clear()
        self._step = 0
