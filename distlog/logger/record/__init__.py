"""What runs on the caller's thread: windows, phases, timers and media."""
