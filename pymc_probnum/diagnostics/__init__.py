"""Checks of a fit, and studies of a solver or an error model."""
