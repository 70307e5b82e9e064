"""Reading the state of the host, the card and the process groups, off the training thread."""
