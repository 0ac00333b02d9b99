"""Facts about a graph that no single node shows."""
