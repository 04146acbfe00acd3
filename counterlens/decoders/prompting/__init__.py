"""Converts prompts to the text that a local model reads. Both engine cores use it."""
