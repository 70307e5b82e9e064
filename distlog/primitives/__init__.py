"""All that works without a Logger."""
