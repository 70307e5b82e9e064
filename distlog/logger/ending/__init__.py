"""Closing every Logger however the process ends, without changing how it ends."""
