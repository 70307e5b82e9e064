"""Writing the run directory."""
