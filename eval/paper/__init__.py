"""Every result of the paper, for any model."""
