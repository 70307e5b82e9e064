"""From tensors to encoded files. Nothing here starts a thread or knows of a sink."""
