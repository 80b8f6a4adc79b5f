"""Reads the graph of a right-hand side for its switches, pulses, powers and indices."""
