"""Noise that is part of the equation, and so must not be switched off with the solver's."""

import pymc as pm

from pymc_probnum.distributions import InflatedNormalRV
from pymc_probnum.forward import Solution

from .swap import nodes_of


def refuse_diffusion(model: pm.Model, tool: str) -> None:
    """For a tool whose reference is an accurate solve without noise."""
    outputs = model.basic_RVs + model.potentials
    noises = [node.op.law.noise for node in nodes_of(InflatedNormalRV, outputs)]
    noises += [node.op.noise for node in nodes_of(Solution, outputs)]
    if any(noise is not None and noise.is_diffusion for noise in noises):
        raise ValueError(
            f"The model's noise makes its equation stochastic, but {tool} compares with the "
            "equation without noise. Use pm.sample, and check the step by fitting again with half."
        )
