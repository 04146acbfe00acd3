"""Devices, model downloads, caches, files and job execution."""
