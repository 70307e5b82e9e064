"""The thread that takes what was recorded to the writer, and on the writer to the outputs."""
