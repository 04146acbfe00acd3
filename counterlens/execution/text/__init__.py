"""Reads documents, receipts, charts and signs: page layout, tables, and answers that are spelled as printed."""
