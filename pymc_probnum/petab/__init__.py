"""PEtab problems as PyMC models. Nothing outside this package imports the `petab` library."""

from importlib.util import find_spec

if find_spec("petab") is None:
    raise ImportError(
        'Reading PEtab problems needs the `petab` extra: pip install ".[petab]" in a clone.'
    )
