"""Whether a fit is the posterior of the equation itself."""

from .chains import Trouble, chain_trouble
from .check import check_solver, judge
from .fit import SAMPLED_LOGP
from .reference import Reference
from .report import SolverCheck

__all__ = [
    "SAMPLED_LOGP",
    "Reference",
    "SolverCheck",
    "Trouble",
    "chain_trouble",
    "check_solver",
    "judge",
]
