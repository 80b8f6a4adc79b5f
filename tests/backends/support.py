"""Small Ops over generated code, which owe nothing to the ODE loop."""

from functools import cache

from pymc_probnum.backends.kernel_op import KernelOp, export
from pymc_probnum.compiler import ir, jit
from tests.support import PYTHON

BACKENDS = {"python": PYTHON, "numba": "NUMBA", "jax": "JAX"}


class VectorKernel(KernelOp):
    """From a vector to one as long. `body(x, y)` writes the work."""

    __props__ = ("body", "otherwise")

    def __init__(self, body, otherwise=None):
        self.body, self.otherwise = body, otherwise

    def layouts(self, shapes):
        return [("n",)], [("n",)]

    def kernel(self, inputs):
        return vector_kernel(self.body, self.otherwise)


@cache
def vector_kernel(body, otherwise=None):
    export(module := ir.Module(), "kernel", [("n",)], [("n",)], body, otherwise)
    return jit.load(module)["kernel"]
