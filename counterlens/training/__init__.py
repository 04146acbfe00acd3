"""Training of CoCT's planner."""
