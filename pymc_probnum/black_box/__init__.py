"""A Python function of NumPy arrays, with no gradient, as a part of a graph."""

from .box import BlackBox
from .op import BlackBoxOp, has_black_box

__all__ = ["BlackBox", "BlackBoxOp", "has_black_box"]
