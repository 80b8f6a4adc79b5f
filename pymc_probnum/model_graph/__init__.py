"""Reads, flattens, evaluates and rewrites the graph of a PyMC model."""
