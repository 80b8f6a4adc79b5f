"""Checks that wait until a graph runs, because `pm.set_data` can change what they find."""

import numpy as np
import pytensor.tensor as pt
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.tensor import TensorVariable


class _Require(Assert):
    """JAX cannot raise. PyMC has it pass over an `Assert` without a warning."""

    def __init__(self, message: str) -> None:
        CheckAndRaise.__init__(self, ValueError, message)


def checked(value: TensorVariable, is_valid: TensorVariable, message: str) -> TensorVariable:
    """`value` if `is_valid`. Otherwise the graph raises, or under JAX gives NaN."""
    return _Require(message)(pt.switch(is_valid, value, np.nan), is_valid)
