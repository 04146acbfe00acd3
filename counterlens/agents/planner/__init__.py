"""CoCT's translation language model (section 4.1): it translates a question into a program."""
