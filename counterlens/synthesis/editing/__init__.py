"""Scene graph edits, image editors and the edit validator."""
