"""Evaluation of answers against gold labels."""
