"""Numba helpers that are compiled apart from their callers."""

import os
import subprocess
import sys

import numpy as np
import pytest

from pymc_probnum.backends.numba_op import NumbaOp, compiled_apart


@compiled_apart
def _scaled(x, factor):
    if not len(x):
        raise ValueError("It is empty.")
    return factor * x


@compiled_apart
def _twice_scaled(x):
    return _scaled(_scaled(x, 2), 1.5)


class Triple(NumbaOp):
    def kernel(x):
        return _twice_scaled(x)


def test_results_and_exceptions_pass_through():
    assert Triple().run(np.arange(3.0)).tolist() == [0, 3, 6]
    with pytest.raises(ValueError, match="It is empty"):
        Triple().run(np.empty(0))


@pytest.mark.slow
def test_a_cached_caller_finds_its_helpers_even_if_theirs_are_lost(tmp_path):
    script = f"from {__name__} import *; test_results_and_exceptions_pass_through()"
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    for run in range(3):
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
        files = [*tmp_path.rglob("*_scaled*.nb?")]
        assert len(files) == 6  # an index and the code, for three signatures
        for file in files if run == 1 else []:
            file.unlink()
