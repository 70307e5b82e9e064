"""The `distlog` command."""
