"""Checkpoints: safetensors in, Orbax in and out. Nothing else knows either format."""
