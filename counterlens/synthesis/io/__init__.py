"""Import and export of pairs."""
