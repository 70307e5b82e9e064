"""How a job ends, as far as a sink can tell from its records."""

from distlog.run.records import Alert, Record, Row, count_of

# What is said of a job that each kind of alert has ended.
ENDINGS = {"lost": "lost a rank", "crash": "crashed", "signal": "was stopped"}


class EndingAlerts:
    """Keeps the alerts that would explain the job's end, if it came now."""

    def __init__(self) -> None:
        self._attempt = 0
        self._alerts: list[Alert] = []
        self._lost: set[int] = set()  # ranks that have not returned

    @property
    def cause(self) -> Alert | None:
        """The first lost rank or crash, or else the first signal. The rest only follow from it."""
        return min(self._alerts, key=lambda alert: alert.kind == "signal", default=None)

    def note(self, record: Record) -> None:
        if not isinstance(record, (Row, Alert)) or record.attempt < self._attempt:
            return
        if record.attempt > self._attempt:  # an export replays every attempt
            self._attempt = record.attempt
            self._alerts.clear()
            self._lost.clear()
        if isinstance(record, Row):
            if self._alerts and record.phase is None and not record.missing:
                self._note_training(record)
        elif record.kind == "returned":
            self._lost.difference_update(record.ranks)
            self._alerts = [alert for alert in self._alerts if not self._is_withdrawn(alert)]
        elif record.kind in ENDINGS:
            self._alerts.append(record)
            if record.kind == "lost":
                self._lost.update(record.ranks)

    def _note_training(self, row: Row) -> None:
        """A script that trains on after Ctrl-C has caught it."""
        if count_of(row) > max(alert.step for alert in self._alerts):
            self._alerts = [alert for alert in self._alerts if alert.signal != "SIGINT"]

    def _is_withdrawn(self, alert: Alert) -> bool:
        return alert.kind == "lost" and self._lost.isdisjoint(alert.ranks)


def summary(alert: Alert) -> str:
    return alert.summary or alert.message.partition("\n")[0]
