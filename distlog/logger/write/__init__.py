"""The writer's side: from all ranks' partial results to rows, and those to the outputs."""
