"""Native code as PyTensor Ops, under the Python, Numba and JAX backends.

Subclass `KernelOp` for generated code, or `NumbaOp` for a Numba function. Importing this package
registers both with every backend.
"""

from . import jax_dispatch, numba_dispatch

__all__ = ["jax_dispatch", "numba_dispatch"]
