"""Calls that every rank of a group makes together."""
