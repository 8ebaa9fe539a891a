"""The run folder, its settings, and the work that fills it with records."""
