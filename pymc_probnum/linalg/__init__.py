"""Differentiable linear algebra: dense inside an ODE's step, sparse for finite elements."""
