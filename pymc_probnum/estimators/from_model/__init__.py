"""Reads an inverse problem off a PyMC model. Imported only when one is asked for."""
