"""A fit's draws, and the density from which they came."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pymc.pytensorf import rvs_in_graph
from pytensor.graph import Variable

from pymc_probnum.forward import Solution
from pymc_probnum.model_graph.evaluate import Draws, OfDraws, batched, count, rows
from pymc_probnum.model_graph.labels import columns
from pymc_probnum.model_graph.log_density import (
    BatchedDensity,
    informed_variables,
    log_densities,
    total,
)
from pymc_probnum.model_graph.minibatch import has_minibatch
from pymc_probnum.model_graph.posterior import draws_of
from pymc_probnum.model_graph.rewrite import free_parents, with_inputs
from pymc_probnum.model_graph.swap import (
    has_inflation,
    is_randomised,
    nodes_of,
    solver_noise,
    unchanged,
)
from pymc_probnum.provenance import origin

from .chains import Chains
from .cloud import Cloud, OfPoints
from .moment_matching import whitened

MIN_DRAWS, MAX_DIMENSIONS = 50, 5000
SAMPLED_LOGP = "sampled_logp"  # the statistic of a fit whose density was not its model's own
_GOLDEN = (np.sqrt(5) - 1) / 2
# With one of these, other step methods took turns with NUTS, or there was no NUTS.
_OTHER_STEPS = {"accept", "accepted", "nstep_in", "p_jump", "scaling"}
_MAX_DISAGREEMENT = 0.2  # the sd, between the log-density that was recorded and the model's


class Fit:
    """The draws of `sampled`, by default of `model` itself, as values of both models' variables.

    Attributes:
        density: The one that was sampled. None if only its values at the draws are known.
        parameters: The variables that the data depend on when there is no solver noise.
        nuisance: Solver noise, and any variable that sets its scale.
        randomised: Whether `model` was sampled, and models its solver's error.
        cloud: The parameters' points, which are `centre + normals @ root`.
        order: All the draws' indices. Any first few reach evenly from the centre to the edge.
        derived: The deterministic variables that follow from the parameters alone.
    """

    def __init__(
        self, model: pm.Model, idata: Any, sampled: pm.Model | None, rng: np.random.Generator
    ) -> None:
        self.model, self.chains, self.rng = model, Chains(model, idata), rng
        models_error = is_randomised(model)
        recorded = None if sampled or models_error else self.chains.stats.get(SAMPLED_LOGP)
        if not (models_error or self.chains.stats) and origin(self.chains.posterior) == "exact":
            raise ValueError(
                "These draws are of a converged solver's posterior, not the model's own, and "
                "have no `sample_stats` to say how they were made. Pass pmp.sample's whole result."
            )
        self.density = BatchedDensity(sampled or model) if recorded is None else None
        self.is_own = sampled is None and recorded is None
        if self.density is not None and self.is_own and not models_error:
            self.parameters = self.density.variables
        else:
            self.parameters = informed_variables(model, log_densities(model, unchanged))
        variables = self.density.variables if self.density else self.parameters
        names = {rv.name for rv in self.parameters}
        self.nuisance = [rv for rv in variables if rv.name not in names]
        self.randomised = self.is_own and (
            not set(solver_noise(model)).isdisjoint(variables)
            or any(has_inflation(model, rv) for rv in variables + model.observed_RVs)
        )

        self.draws = _usable_draws(self.chains, [*dict.fromkeys(variables + self.parameters)])
        self.cloud = Cloud(model, self.parameters, self.draws)
        if (size := self.cloud.points.shape[1]) > MAX_DIMENSIONS:
            raise ValueError(
                f"The model has {size:,} parameters, but the limit is {MAX_DIMENSIONS:,}. "
                "Refit with a finer discretisation, and use compare_posteriors."
            )
        self.normals, self.centre, self.root = whitened(self.cloud.points)
        self.order = _spread_out(np.linalg.norm(self.normals, axis=1), rng)
        self._logp = np.full(len(self.order), np.nan) if recorded is None else recorded.ravel()
        self._scores = np.full(self.cloud.points.shape, np.nan)
        self.derived = [
            var
            for var in model.deterministics
            if var.name in self.chains.posterior and _follows_from(model, var, self.parameters)
        ]

    @cached_property
    def derive(self) -> OfDraws:
        return batched(self.model, self.derived)

    @cached_property
    def quantities(self) -> pd.DataFrame:
        """The draws of the parameters and of what is derived from them."""
        return columns(self.chains.posterior[[x.name for x in self.parameters + self.derived]])

    @cached_property
    def jacobians(self) -> np.ndarray:
        return self.cloud.draws(self.cloud.points, np.arange(len(self.order)))[1]

    @cached_property
    def sampled_cloud(self) -> Cloud:
        """The points among which the sampler moved."""
        if self.density is None or self.density.variables == self.parameters:
            return self.cloud
        return Cloud(self.density.model, self.density.variables, self.draws)

    @cached_property
    def score(self) -> OfPoints | None:
        """The gradient of `density` on `sampled_cloud`, if there is one."""
        return self.sampled_cloud.score(self.density) if self.density else None

    def scores(self, which: np.ndarray) -> np.ndarray:
        """`score` at the draws with these indices, where there is no nuisance."""
        if self.score and len(fresh := which[np.isnan(self._scores[which, 0])]):
            self._scores[fresh] = self.score(self.cloud.points[fresh], fresh)
        return self._scores[which]

    def logp(self, which: np.ndarray) -> np.ndarray:
        """The fit's log-density at the draws with these indices."""
        if self.density and len(fresh := which[np.isnan(self._logp[which])]):
            self._logp[fresh] = self.density(rows(self.draws, fresh))[0]
        if not np.isfinite(self._logp[which]).all():
            raise ValueError(
                "The model gives some of these draws no density, so they were not sampled from "
                "it. Pass the model that was sampled, with the data that it had then."
            )
        return self._logp[which]

    def conditional_logp(self, which: np.ndarray) -> np.ndarray:
        """`logp` without the prior of the nuisance, which a refined model leaves as it is."""
        if not self.nuisance:
            return self.logp(which)
        return self.logp(which) - self._nuisance_prior(rows(self.draws, which))[0]

    @cached_property
    def _nuisance_prior(self) -> OfDraws:
        assert self.density is not None
        return batched(self.density.model, [total(self.density.terms, self.nuisance)])

    @property
    def followed_gradients(self) -> bool | None:
        """Whether the sampler did; None if the fit does not say."""
        return "diverging" in self.chains.stats if self.chains.stats else None

    def is_of_another_model(self, which: np.ndarray) -> bool:
        """Whether the log-density that NUTS recorded at these draws is not the model's."""
        stats, model = self.chains.stats, self.model
        recorded = stats.get("logp", stats.get("lp"))
        is_comparable = (
            self.is_own
            and self.followed_gradients
            and _OTHER_STEPS.isdisjoint(stats)
            and self.density is not None
            and self.density.variables == model.free_RVs
            and not has_minibatch([*model.basic_RVs, *model.rvs_to_values.values()])
        )
        if not is_comparable or recorded is None or recorded.ndim != 2:
            return False
        cloud, recorded = self.sampled_cloud, recorded.ravel()[which]
        logp = self.logp(which) + cloud.draws(cloud.points[which], which)[1]
        rounding = 100 * np.finfo(model.free_RVs[0].dtype).eps * np.abs(logp).max()
        # Some samplers record the potential energy under this name.
        gap = min(np.std(logp - recorded), np.std(logp + recorded))
        return bool(gap > _MAX_DISAGREEMENT + rounding)


def _spread_out(radii: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Multiples of the golden ratio fall below any bound at nearly even intervals."""
    fractions = (np.arange(len(radii)) * _GOLDEN + rng.random()) % 1
    return np.argsort(radii)[np.argsort(fractions)]


def _usable_draws(chains: Chains, variables: list[Variable]) -> Draws:
    if not variables:
        raise ValueError("The data depend on no free variable, so there is no posterior to check.")
    draws = draws_of(chains.posterior, variables)
    if count(draws) < MIN_DRAWS:
        raise ValueError(
            f"The posterior has {count(draws)} draws, but at least {MIN_DRAWS} are needed."
        )
    if lost := [rv.name for rv, values in draws.items() if not np.isfinite(values).all()]:
        raise ValueError(f"Some draws of {', '.join(lost)} are NaN or infinite. Drop those first.")
    return draws


def _follows_from(model: pm.Model, var: Variable, parameters: list[Variable]) -> bool:
    """Whether `var` is a function of some of `parameters`, with no solve and no randomness."""
    parents = free_parents(model, [var])
    if not parents or not set(parents) <= set(parameters):
        return False
    _, graphs = with_inputs(model, parents, [var])
    return not nodes_of(Solution, graphs) and not rvs_in_graph(graphs)
