"""Records -> outcomes, summaries, paired tests and verdicts. It needs no model."""
