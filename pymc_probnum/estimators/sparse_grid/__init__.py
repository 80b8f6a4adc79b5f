"""Dimension-adaptive sparse grids: Smolyak quadrature and interpolation."""
