"""The randomisations: models of a solver's error."""

from .base import Noise, Step
from .steps import AdditiveNoise, LocalErrorNoise, RandomSteps

__all__ = ["AdditiveNoise", "LocalErrorNoise", "Noise", "RandomSteps", "Step"]
