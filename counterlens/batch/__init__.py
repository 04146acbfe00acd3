"""Resumable answering of many questions."""
