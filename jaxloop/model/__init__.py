"""The decoder as Flax NNX modules, and the recurrence over its layers."""
