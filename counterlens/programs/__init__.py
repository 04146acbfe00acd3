"""Reasoning programs, scene graphs and the ontology that they share."""
