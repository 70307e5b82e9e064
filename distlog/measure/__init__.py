"""Measurements that work without a Logger."""
