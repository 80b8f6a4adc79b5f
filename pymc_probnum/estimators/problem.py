"""A Bayesian inverse problem with Gaussian noise."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pymc_probnum.coercion import as_array
from pymc_probnum.estimators.posterior.criteria import with_evidence
from pymc_probnum.estimators.posterior.strategy import posterior_mean
from pymc_probnum.estimators.sparse_grid.refinement import checked_decay
from pymc_probnum.estimators.sparse_grid.smolyak import MAX_EVALUATIONS
from pymc_probnum.estimators.sparse_grid.surrogate import Surrogate, fit_surrogate

from .evaluations import BatchFunction, Budget, SolveCache
from .measurements import MeasurementNoise, Measurements, shapes_agree
from .priors import Priors
from .results import PosteriorMean, shaped, warn_if_missed
from .stopping import Tolerance

if TYPE_CHECKING:
    import pymc as pm


class InverseProblem:
    """data = forward(x) + Gaussian noise, for parameters x with independent priors.

    The problem remembers every solve. Calling a method again, after an interrupt or a failure,
    with a tighter tolerance or with other data, pays only for points that are new.

    Args:
        forward: Maps points of shape `(n, dim)` to predictions of shape `(n, ...)`.
        priors: One frozen continuous `scipy.stats` distribution for each parameter.
        sigma: The noise's standard deviation: one number, or one for each entry of a measurement.
            If it is unknown, give its prior, as in `stats.halfnorm(scale=1)`.
        cov: Instead of `sigma`, the covariance matrix of a flattened measurement.
        qoi: The quantity of interest, shaped like `forward`; `forward` itself by default.
        decay: The relative influence of each parameter, as in `smolyak`.
        data: The default data for `posterior_mean`.
    """

    def __init__(
        self,
        forward: BatchFunction,
        priors: Iterable[Any],
        *,
        sigma: Any = None,
        cov: ArrayLike | None = None,
        qoi: BatchFunction | None = None,
        decay: ArrayLike | str | None = None,
        data: ArrayLike | None = None,
    ) -> None:
        self.noise, self.data = MeasurementNoise(sigma, cov), data
        functions = {"forward": forward} | ({} if qoi in (None, forward) else {"qoi": qoi})
        self.solves = SolveCache(functions, Priors(priors))  # type: ignore[arg-type]
        self.decay = checked_decay(decay, self.solves.priors.dim)
        self.parameter_names = [f"x[{j}]" for j in range(self.solves.priors.dim)]

    @property
    def forward(self) -> BatchFunction:
        return self.solves.functions["forward"]

    @property
    def qoi(self) -> BatchFunction:
        return self.solves.functions.get("qoi", self.forward)

    @property
    def priors(self) -> list[Any]:
        return [marginal.prior for marginal in self.solves.priors.marginals]

    @classmethod
    def from_model(
        cls,
        model: "pm.Model | None" = None,
        *,
        qoi: Any | Sequence[Any] = None,
        decay: ArrayLike | str | None = None,
    ) -> "InverseProblem":
        """Take the priors, the forward map, the noise and the data from a PyMC model.

        The free variables need continuous priors with fixed parameters, and the observed ones must
        be `Normal` or `MvNormal`. A `Normal`'s `sigma` may be unknown; it is then integrated out,
        and is not among `parameter_names`. `pm.Data` is read once, now, and the problem warns
        if it is used after that has changed.

        Args:
            model: The model; the one in context by default.
            qoi: A variable of the model, its name or any expression of the free variables. A list
                of them is flattened and joined. The default is the observations' mean.
            decay: As in `smolyak`, in the order of `parameter_names`.
        """
        from .from_model.translate import translate

        arguments, names, scales, warn_if_stale = translate(model, qoi)
        problem = cls(**arguments, decay=decay)
        problem.parameter_names, problem.noise.scales = names, scales
        problem.solves.before_run = warn_if_stale
        return problem

    def posterior_mean(
        self,
        data: ArrayLike | None = None,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        max_evaluations: int = MAX_EVALUATIONS,
        executor: Executor | None = None,
        progressbar: bool = False,
    ) -> PosteriorMean:
        """The posterior mean of the quantity of interest given one measurement, and the evidence.

        Args:
            data: Shaped like the prediction for one point. NaN marks a missing entry.
            atol: Absolute tolerance, as in `smolyak`.
            rtol: Relative tolerance, as in `smolyak`. The log evidence is held to 100 times it.
            max_evaluations: The most points to use, remembered ones included.
            executor: Any `concurrent.futures` executor, to solve in parallel.
            progressbar: Show the solves as they are made.
        """
        if data is None and self.data is None:
            raise TypeError("posterior_mean needs data, as this problem was given none.")
        values = as_array(self.data if data is None else data, "data")
        tolerance, budget = Tolerance.of(atol, rtol), Budget(self.solves, max_evaluations, executor)
        shape = budget.shapes()[0]
        if not shapes_agree(values.shape, shape):
            raise ValueError(
                f"data has shape {values.shape}, but forward gives shape {shape} for a point. "
                "For repeated measurements use joint_posterior_mean or binned_mlmc."
            )
        measurements = Measurements(values[None], None, self.noise, shape)
        return self._solve(measurements, tolerance, budget, progressbar)

    def joint_posterior_mean(
        self,
        measurements: ArrayLike,
        *,
        observe: ArrayLike | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        max_evaluations: int = MAX_EVALUATIONS,
        executor: Executor | None = None,
        progressbar: bool = False,
    ) -> PosteriorMean:
        """The posterior mean given all measurements at once, each with its own noise.

        This is the estimate that tends to the truth as measurements are added. `binned_mlmc`
        instead averages the posterior means given one measurement each, which does not.
        `measurements` and `observe` are as there, and the other arguments as in `posterior_mean`.
        """
        tolerance, budget = Tolerance.of(atol, rtol), Budget(self.solves, max_evaluations, executor)
        rows = Measurements(measurements, observe, self.noise, budget.shapes()[0])
        return self._solve(rows, tolerance, budget, progressbar)

    def surrogate(
        self,
        *,
        atol: float | None = None,
        max_evaluations: int = MAX_EVALUATIONS,
        executor: Executor | None = None,
        progressbar: bool = False,
    ) -> Surrogate:
        """A polynomial stand-in for the forward map, for NumPy arrays and PyTensor tensors.

        Args:
            atol: The root mean square error allowed in each output, under the prior. The default
                is a hundredth of the noise's standard deviation, or of a low one if it is unknown.
            max_evaluations: The most points to use, remembered ones included.
            executor: Any `concurrent.futures` executor, to solve in parallel.
            progressbar: Show the solves as they are made.
        """
        if atol is not None and not 0 < atol < np.inf:
            raise ValueError(f"atol must be positive and finite, got {atol}.")
        budget = Budget(self.solves, max_evaluations, executor)
        shape = budget.shapes()[0]
        tolerance = self.noise.least_deviations(shape) / 100 if atol is None else atol
        with budget.progress(progressbar):
            result = fit_surrogate(budget, self.decay, tolerance)
        warn_if_missed(result)
        return result

    def __repr__(self) -> str:
        dim, count = self.solves.priors.dim, self.solves.count
        return f"InverseProblem({dim} parameter{'s' * (dim > 1)}, {count:,} solves remembered)"

    def _solve(
        self, measurements: Measurements, tolerance: Tolerance, budget: Budget, progressbar: bool
    ) -> PosteriorMean:
        likelihood = measurements.joint(np.arange(len(measurements)))
        with budget.progress(progressbar):
            outcome, method = posterior_mean(
                budget, likelihood, with_evidence(tolerance), self.decay
            )
        levels = len(likelihood.scaled)
        stop, sigma_shape = len(outcome.value) - levels, (levels,) if levels > 1 else ()
        result = PosteriorMean(
            value=shaped(outcome.value[1:stop], self.solves.shapes[-1]),
            error=shaped(outcome.error[1:stop], self.solves.shapes[-1]),
            sigma=shaped(outcome.value[stop:], sigma_shape) if levels else None,
            sigma_error=shaped(outcome.error[stop:], sigma_shape) if levels else None,
            evaluations=budget.evaluations,
            converged=outcome.converged,
            message=outcome.status.value,
            log_evidence=float(outcome.value[0] + likelihood.constant),
            log_evidence_error=float(outcome.error[0]),
            method=method,
        )
        warn_if_missed(result, stacklevel=4)
        return result
