"""Statistics of gradients: `norms` measures each parameter, and `grad_stats` sums them up."""
