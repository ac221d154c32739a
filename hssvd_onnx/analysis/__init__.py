"""Finding a graph's layers, attention blocks, channel groups and other structure."""
