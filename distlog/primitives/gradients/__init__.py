"""Statistics of gradients, sharded ones too."""
