"""Implementations of the protocols in `decoders.base`."""
