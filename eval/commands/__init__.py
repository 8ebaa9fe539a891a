"""The commands of the experiments. Each parses flags, and calls what a notebook could."""
