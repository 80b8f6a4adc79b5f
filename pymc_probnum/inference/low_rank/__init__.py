"""Laplace's approximation for thousands of unknowns, of which the data inform a few mixtures."""
