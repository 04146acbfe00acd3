"""Program sampling and question generation."""
