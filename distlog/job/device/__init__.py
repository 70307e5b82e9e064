"""Everything that knows about accelerators: streams, clocks, copies and memory."""
