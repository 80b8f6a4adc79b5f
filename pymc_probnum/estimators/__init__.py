"""Sparse-grid quadrature, posterior expectations and binned MLMC: NumPy in, NumPy out."""
