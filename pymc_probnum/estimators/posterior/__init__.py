"""Posterior expectations of an inverse problem."""
