"""The visual tools that a program's steps call."""
