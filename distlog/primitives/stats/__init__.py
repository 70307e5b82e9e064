"""Mergeable statistics. Nothing here communicates."""
