"""Typed fields from images, each asked as its own question."""
