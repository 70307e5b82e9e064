"""Reading run directories, without torch."""
