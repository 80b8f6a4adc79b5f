"""Weak forms that a user writes pointwise, and their solution by Newton's method."""
