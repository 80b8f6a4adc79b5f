"""Reads, flattens, evaluates and rewrites the graph of a PyMC model.

Every graph here is a function of the model's own random variables, on their own scales, and finds
them by identity. A name is used only to look a variable up in a fit.
"""
