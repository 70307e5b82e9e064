"""Deciding when something is wrong with a job, and which ranks to name."""
