"""Reads the model and the tables. Only this package needs the `petab` extra, once it is called."""

from importlib.util import find_spec
from typing import Any

from pymc_probnum.petab.problem import PetabProblem


def read_problem(source: Any) -> PetabProblem:
    """From a path, or from one of the `petab` library's problems."""
    if find_spec("petab") is None:
        raise ImportError(
            'Reading PEtab problems needs the `petab` extra: pip install ".[petab]" in a clone.'
        )
    from .library import loaded_problem

    return loaded_problem(source).checked()
