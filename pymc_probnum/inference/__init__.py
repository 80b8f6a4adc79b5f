"""Tools for fitting: starting points, the noise's scale, and predictions from a fit."""
