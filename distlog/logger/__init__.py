"""The Logger, and the machinery between its calls and the sinks."""
