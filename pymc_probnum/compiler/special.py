"""SciPy's special functions, which generated code calls through their C interface."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from numba.extending import get_cython_function_address
from pytensor import scalar as ps
from scipy.special import cython_special

from . import foreign, ir
from .scalar_rules import has_rule


class _CFunction(NamedTuple):
    address: int


def is_special(op: ps.ScalarOp) -> bool:
    """Whether SciPy has it, and `scalar_rule` has not."""
    return not has_rule(op) and _function_for(op) is not None


def call_special(op: ps.ScalarOp, operands: Sequence[Any]) -> Any:
    """Write a call, for a module with one lane."""
    symbol = foreign.external(_function_for(op))
    skips_dispatch = ir.Value("0", ir.INT32)  # Cython's last argument
    return ir.call(ir.REAL, symbol, *map(ir.real, operands), skips_dispatch, pure=True)


@cache
def _function_for(op: ps.ScalarOp) -> _CFunction | None:
    """Of the versions that Cython made for each dtype, the one that takes and gives doubles."""
    path, n_inputs, _ = getattr(op, "nfunc_spec", None) or ("", 0, 0)
    module, _, name = path.rpartition(".")
    if module != "scipy.special":
        return None
    signature = f'"double ({"double, " * n_inputs}int __pyx_skip_dispatch)"'
    for symbol, capsule in cython_special.__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse[_\d]+)?{name}", symbol) and signature in repr(capsule):
            return _CFunction(get_cython_function_address(cython_special.__name__, symbol))
    return None
