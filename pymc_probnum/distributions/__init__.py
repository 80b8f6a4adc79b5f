"""RandomSolution and InflatedNormal. They know forward models, but not their kinds."""

from .forward_rv import DEFAULT_NOISE
from .inflated_normal import InflatedNormal
from .inflated_rv import InflatedNormalRV
from .observation import Observation
from .random_solution import RandomSolution, seeded_ensemble

__all__ = [
    "DEFAULT_NOISE",
    "InflatedNormal",
    "InflatedNormalRV",
    "Observation",
    "RandomSolution",
    "seeded_ensemble",
]
