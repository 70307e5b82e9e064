"""Pure functions from ranks' windows to rows and alerts."""
