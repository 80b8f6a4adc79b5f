"""Do a model's intervals hold the truth? Simulates data with an accurate solver, and refits."""

from .report import CoverageStudy
from .study import coverage_study

__all__ = ["CoverageStudy", "coverage_study"]
