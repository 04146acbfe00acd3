"""Readers of external data formats."""
