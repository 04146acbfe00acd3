"""Attention over the engine's KV cache."""
