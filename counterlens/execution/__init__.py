"""Execution of a program on a scene graph or on an image."""
