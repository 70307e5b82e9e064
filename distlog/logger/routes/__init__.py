"""Where a rank's messages go: into the writer on this rank, or through the store to another."""
