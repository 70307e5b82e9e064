"""Checking media calls, and making their data small. Nothing here starts a thread."""
