"""Searches for a schedule and its scales, and their confirmation on held-out items."""
