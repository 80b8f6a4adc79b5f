"""The randomisations: models of a solver's error."""

from .models import AdditiveNoise, LocalErrorNoise, Noise, RandomSteps, Step

__all__ = ["AdditiveNoise", "LocalErrorNoise", "Noise", "RandomSteps", "Step"]
