"""Native code as PyTensor Ops, under the Python, Numba and JAX backends."""
