"""Helpers for the training and validation loops."""
