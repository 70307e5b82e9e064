"""The run directory, the sinks, the rank's log and stderr, each behind its own queue."""
