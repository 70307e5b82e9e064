"""From tensors to pixels and sound, and from those to files. Nothing here starts a thread."""
