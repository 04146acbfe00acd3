"""The pair store, and CoCT's example selection."""
