"""Discontinuities of the right-hand side and of the state."""
