"""A fit's draws, re-evaluated with refined forward models and probed for failed solves."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.pytensorf import rvs_in_graph
from pytensor.graph import Variable

from pymc_probnum.forward import Solution
from pymc_probnum.model_graph.coordinates import Coordinates, is_discrete
from pymc_probnum.model_graph.evaluate import Draws, batched, count, rows
from pymc_probnum.model_graph.failures import failure_reason
from pymc_probnum.model_graph.labels import columns
from pymc_probnum.model_graph.log_density import BatchedDensity, total
from pymc_probnum.model_graph.posterior import draws_of
from pymc_probnum.model_graph.rewrite import free_parents, with_inputs
from pymc_probnum.model_graph.swap import Swap, has_inflation, nodes_of, solver_noise, unchanged

from .moment_matching import moved, whitened
from .psis import ImportanceWeights, smoothed

MIN_DRAWS, MAX_DIMENSIONS = 50, 5000
MAX_REFINED_FAILURES = 0.5  # the share of draws beyond which there is nothing left to weight
_GOOD_EFFICIENCY = 0.7  # weights this even gain nothing from moving the draws
_REGION = 0.95
_BISECTIONS = 6


@dataclass(frozen=True)
class RefinedSample:
    """Weighted draws of the refined posterior. `first` are the weights before any were moved."""

    points: np.ndarray
    draws: Draws
    weights: ImportanceWeights
    first: ImportanceWeights
    failure_share: float
    failure_reason: str | None

    @property
    def was_moved(self) -> bool:
        return self.weights is not self.first

    @property
    def masses(self) -> np.ndarray:
        """Draws that were moved are a better guide than weights that a few of them dominate."""
        if self.weights.usable or not self.was_moved:
            return self.weights.values
        return np.full(len(self.points), 1 / len(self.points))


class _Cloud:
    """Draws as `points` of the unconstrained space. Discrete variables have no place there."""

    def __init__(self, model: pm.Model, variables: list[Variable], draws: Draws) -> None:
        self.discrete = {rv: draws[rv] for rv in variables if is_discrete(rv)}
        self._coordinates = coordinates = Coordinates(
            model, [rv for rv in variables if not is_discrete(rv)]
        )
        (self.points,) = batched(model, [coordinates.of_variables()])(draws)
        outputs = [coordinates.log_jacobian, *coordinates.of_vector(coordinates.variables)]
        self._backward = batched(model, outputs, [coordinates.vector])

    def draws(self, points: np.ndarray, origins: np.ndarray) -> tuple[Draws, np.ndarray]:
        """The draws at `points` and the log-Jacobians; `origins` index the discrete values."""
        discrete = rows(self.discrete, origins)
        jacobian, *natural = self._backward(discrete | {self._coordinates.vector: points})
        return discrete | dict(zip(self._coordinates.variables, natural, strict=True)), jacobian


class RefinedFit:
    """A posterior's draws, with its model's density before and after refinement."""

    def __init__(self, model: pm.Model, posterior: xr.Dataset, refine: Swap) -> None:
        self.model, self.posterior, self.refine = model, posterior, refine
        self.density, self.refined = BatchedDensity(model), BatchedDensity(model, refine)
        if not self.refined.marks:
            raise ValueError(
                "The model has no data that depend on a forward model, so there is no solver to "
                "check. Pass the model that uses solve(), InflatedNormal or RandomSolution."
            )
        variables, parameters = self.density.variables, self.refined.variables
        self.draws = _usable_draws(posterior, variables)
        self.n_draws = count(self.draws)
        # Solver noise, and any variable that sets its scale.
        self.nuisance = [rv for rv in variables if rv not in parameters]
        self.randomised = not set(solver_noise(model)).isdisjoint(variables) or any(
            has_inflation(model, rv) for rv in variables + model.observed_RVs
        )
        self.cloud = _Cloud(model, parameters, self.draws)
        if (size := self.cloud.points.shape[1]) > MAX_DIMENSIONS:
            raise ValueError(
                f"The model has {size:,} parameters, but the limit is {MAX_DIMENSIONS:,}. "
                "Refit with a finer discretisation, and use compare_posteriors."
            )
        self.normals, self.centre, self.root = whitened(self.cloud.points)
        self._logp = np.full(self.n_draws, np.nan)
        self.derived = [
            var
            for var in model.deterministics
            if var.name in posterior and _follows_from(model, var, parameters)
        ]
        self._derive = batched(model, self.derived)

    def choose(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Indices of draws, spread evenly from the posterior's centre to its edge."""
        outward = np.argsort(np.linalg.norm(self.normals, axis=1))
        return np.array([rng.choice(x) for x in np.array_split(outward, min(size, self.n_draws))])

    def logp(self, which: np.ndarray) -> np.ndarray:
        """The fit's log-density at the draws with these indices."""
        if len(fresh := which[np.isnan(self._logp[which])]):
            self._logp[fresh] = self.density(rows(self.draws, fresh))[0]
        if not np.isfinite(self._logp[which]).all():
            raise ValueError(
                "The model gives some of these draws no density, so they were not sampled from "
                "it. Pass the model that was sampled, with the data that it had then."
            )
        return self._logp[which]

    def reweighted(self, chosen: np.ndarray, rng: np.random.Generator) -> RefinedSample:
        points, draws = self.cloud.points[chosen], rows(self.draws, chosen)
        logp, failed = self.refined(draws)
        reason = self._why(self.refine, draws, failed)
        ratios = logp - self.logp(chosen)
        if self.nuisance:  # in the refined model, these keep their prior
            ratios += batched(self.model, [total(self.density.terms, self.nuisance)])(draws)[0]
        first = smoothed(ratios)
        is_good = first.usable and first.efficiency > _GOOD_EFFICIENCY
        can_move = points.size > 0 and not (self.nuisance and self.cloud.discrete)
        if is_good or not can_move or failed.mean() > MAX_REFINED_FAILURES:
            return RefinedSample(points, draws, first, first, failed.mean(), reason)
        points, weights = self._moved(chosen, rng)
        draws = self.cloud.draws(points, chosen)[0]
        return RefinedSample(points, draws, weights, first, failed.mean(), reason)

    def _moved(
        self, chosen: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, ImportanceWeights]:
        """The chosen points, carried to the refined posterior, and their weights there."""
        # With sampled noise, the parameters' own density is unknown: a Gaussian stands in.
        normals = rng.standard_normal(self.normals.shape) if self.nuisance else self.normals
        jacobians = self.cloud.draws(self.cloud.points, np.arange(self.n_draws))[1]

        def source(which: np.ndarray) -> np.ndarray:
            if self.nuisance:
                return -(normals[which] ** 2).sum(axis=1) / 2
            return self.logp(which) + jacobians[which]

        def target(points: np.ndarray, which: np.ndarray) -> np.ndarray:
            draws, jacobian = self.cloud.draws(points, which)
            return self.refined(draws)[0] + jacobian

        centre, root = moved(target, normals, self.centre, self.root, source, rng)
        points = centre + normals[chosen] @ root
        return points, smoothed(target(points, chosen) - source(chosen))

    def _dataset(self, draws: Draws) -> xr.Dataset:
        """The parameters, and the deterministic variables that follow from them alone."""
        values = {rv.name: draws[rv] for rv in self.refined.variables}
        values |= zip((var.name for var in self.derived), self._derive(draws), strict=True)
        template = self.posterior[list(values)].transpose("chain", "draw", ...)
        coords = {
            name: x for name, x in template.coords.items() if not {"chain", "draw"} & {*x.dims}
        }
        coords |= {"chain": [0], "draw": np.arange(count(draws))}
        return xr.Dataset(
            {name: (template[name].dims, x[None]) for name, x in values.items()}, coords
        )

    def table(self, chosen: np.ndarray, sample: RefinedSample) -> pd.DataFrame:
        before, after = (
            columns(self._dataset(x)) for x in (rows(self.draws, chosen), sample.draws)
        )
        whole = columns(self.posterior[[v.name for v in self.refined.variables + self.derived]])
        mean = sample.masses @ after
        sd = np.sqrt(sample.masses @ (after - mean) ** 2)
        # The chosen draws' own Monte Carlo error is known, and is taken out of both moments.
        ratio = before.std(ddof=0) / sd
        if not sample.was_moved:
            mean = whole.mean() + (mean - before.mean()) * whole.std() / before.std()
        else:
            mean -= (before.mean() - whole.mean()) / ratio.clip(1)
        table = pd.DataFrame({"mean": whole.mean(), "sd": whole.std(), "refined_mean": mean})
        table["refined_sd"] = table["sd"] / ratio
        table["shift"], table["sd_ratio"] = (mean - table["mean"]) / table["sd"], ratio
        return table[before.max() - before.min() > 1e-13 * before.abs().max()]

    def distance(self, sample: RefinedSample) -> float:
        if not sample.points.size:
            return 0.0
        offset = np.linalg.solve(self.root.T, sample.masses @ sample.points - self.centre)
        return float(
            np.linalg.norm(offset) / np.quantile(np.linalg.norm(self.normals, axis=1), _REGION)
        )

    def resampled(self, sample: RefinedSample, rng: np.random.Generator) -> xr.DataTree:
        size = len(sample.points)
        systematic = (np.arange(size) + rng.random()) / size
        picked = np.searchsorted(np.cumsum(sample.masses), systematic).clip(max=size - 1)
        corrected = self._dataset(rows(sample.draws, rng.permutation(picked)))
        return xr.DataTree.from_dict({"posterior": corrected})

    def cut_off(self, chosen: np.ndarray, rng: np.random.Generator) -> tuple[float, str | None]:
        """The share of probes that meet a failure where the posterior still has mass, and why."""
        cloud = self.cloud
        if self.nuisance:
            cloud = _Cloud(self.model, self.density.variables, self.draws)
        one, other = cloud.points[rng.integers(self.n_draws, size=(2, len(chosen)))]
        inner = cloud.points[chosen]
        outer = inner + (one - other) / 2
        failed = self.density(cloud.draws(outer, chosen)[0])[1]
        if not failed.any():
            return 0.0, None
        # A probe may leave a curved posterior long before it fails, so bisect to the wall.
        inner, outer, origins = inner[failed], outer[failed], chosen[failed]
        for _ in range(_BISECTIONS):
            middle = (inner + outer) / 2
            beyond = self.density(cloud.draws(middle, origins)[0])[1][:, None]
            inner, outer = np.where(beyond, inner, middle), np.where(beyond, middle, outer)
        cut = self.density(cloud.draws(inner, origins)[0])[0] >= self.logp(chosen).min()
        return cut.sum() / len(chosen), self._why(unchanged, cloud.draws(outer, origins)[0], cut)

    def _why(self, swap: Swap, draws: Draws, failed: np.ndarray) -> str | None:
        return failure_reason(self.model, swap, rows(draws, failed)) if failed.any() else None

    def chains_disagree(self) -> bool:
        """Whether the variance between chains exceeds that within them, for some parameter."""
        chains = np.array(np.split(self.cloud.points, self.posterior.sizes["chain"]))
        return bool((chains.mean(axis=1).var(axis=0) > chains.var(axis=1).mean(axis=0)).any())


def _usable_draws(posterior: xr.Dataset, variables: list[Variable]) -> Draws:
    if not variables:
        raise ValueError("The data depend on no free variable, so there is no posterior to check.")
    draws = draws_of(posterior, variables)
    if count(draws) < MIN_DRAWS:
        raise ValueError(
            f"The posterior has {count(draws)} draws, but at least {MIN_DRAWS} are needed."
        )
    if all((values == values[0]).all() for values in draws.values()):
        raise ValueError("Every draw is the same: the sampler never moved. Fix that first.")
    return draws


def _follows_from(model: pm.Model, var: Variable, parameters: list[Variable]) -> bool:
    """Whether `var` is a function of some of `parameters`, with no solve and no randomness."""
    parents = free_parents(model, [var])
    if not parents or not set(parents) <= set(parameters):
        return False
    _, graphs = with_inputs(model, parents, [var])
    return not nodes_of(Solution, graphs) and not rvs_in_graph(graphs)
