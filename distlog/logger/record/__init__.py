"""What runs on the caller's threads: the count, the clock, phases and waiting media."""
