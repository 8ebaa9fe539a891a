"""Prompts in; replies or log-probabilities out."""
