"""One posterior mean: by direct quadrature, or through an interpolant of the forward map."""

from collections.abc import Callable
from functools import partial

import numpy as np

from . import cheap
from .adaptive import OUT_OF_BUDGET, PROBES, Outcome, Run
from .frames import Frame
from .goals import Faithful, Model, Pilot, Pointwise, Ratios, Tolerances
from .modes import Mode, energies, find_modes, heaviest
from .priors import Priors
from .sampling import prior_draws
from .solves import Budget, NotFiniteError

MILD = 1.0  # the largest contrast of a likelihood that is integrated directly
RADIUS = 14.0  # of the region in which a local interpolant is used, in its frame's units
SHARE = 0.7  # of the tolerance, for the interpolant; the rest is for integrating it

NEAR_ZERO = "a mean is too close to zero for rtol; give atol"
FAR_REACHING = "the posterior reaches too far from its mode for an interpolant to cover it"
DIRECT = "sparse grid on the prior"
GLOBAL = "interpolant of the forward map over the prior"
LOCAL = "interpolant of the forward map around the mode"


class Interpolated:
    """The forward map interpolated over the prior, or only around a mode if `frame` is given."""

    def __init__(self, run: Run, priors: Priors, split: Model, frame: Frame | None) -> None:
        self.run, self.priors, self.split, self.frame = run, priors, split, frame
        self.method = GLOBAL if frame is None else LOCAL
        self.resolved = self._probed = False
        self._value: np.ndarray | None = None

    def resolve(self, allowance: int) -> None:
        """Refine until the interpolant's error is below the noise, so that its modes are real."""
        goal = Pointwise(lambda values: self.split(values)[0])
        self.resolved = not self.run.advance(goal, allowance).problem

    def refine(self, tolerances: Tolerances, allowance: int) -> Outcome:
        """Refine where the posterior is. That moves the posterior, so repeat until it stays."""
        run = self.run
        for lap in range(8):
            self._survey()
            draws = self._own(self.pilot.draws)
            if lap and not self._probed and allowance >= PROBES:
                run.probe(np.random.default_rng(0).choice(draws, PROBES, p=self.pilot.weights))
                allowance, self._probed = allowance - PROBES, True
            value = self.pilot.value if self._value is None else self._value
            tolerance = SHARE * tolerances(value, self.pilot.spread)
            goal = Faithful(run, self.split, self.pilot, draws, tolerance)
            before = run.evaluations
            self.outcome = run.advance(goal, allowance)
            spent = run.evaluations - before
            allowance -= spent
            if lap and spent <= before / 10:
                break
        if self.frame is not None:
            # The mass near the region's rim stands for the mass beyond it.
            rim = np.abs(draws[:, self.frame.informed]).max(axis=1) > 0.7 * RADIUS
            error = self.outcome.error + self.pilot.weights[rim].sum() * RADIUS * self.pilot.spread
            missed = (error > 1.2 * tolerance).any()
            problem = self.outcome.problem or (FAR_REACHING if missed else "")
            self.outcome = self.outcome._replace(error=error, problem=problem)
        return self.outcome

    def finish(self, tolerances: Tolerances) -> Outcome:
        fit, model = self.outcome, self._model()

        def share(value: np.ndarray, _: np.ndarray) -> np.ndarray:
            # The interpolant's error estimate is cautious, so stay far below it if it missed.
            wanted = (1 - SHARE) * tolerances(value, self.pilot.spread)
            return np.maximum(wanted, np.minimum(1e-4 * fit.error, 1e-3 * self.pilot.spread))

        cost = self.run.grid.size * (1 + self.run.values.shape[1] / 10) + 20 * self.priors.dim
        effort = int(np.clip(2e9 / cost, 50_000, 400_000))
        inner = cheap.integrate(model, self.priors, self.modes, self.pilot, share, effort)
        error, tolerance = fit.error + inner.error, tolerances(inner.value, self.pilot.spread)
        problem = fit.problem
        if not problem and (error > tolerance).any():
            problem = inner.problem or NEAR_ZERO
        self._value = inner.value
        return Outcome(inner.value, error, tolerance, problem)

    def _survey(self) -> None:
        model = self._model()
        self.modes: list[Mode] = (
            cheap.search(model, self.priors) if self.frame is None else [self.frame.mode]
        )
        self.pilot: Pilot = cheap.survey(model, self.priors, self.modes)

    def _own(self, t: np.ndarray) -> np.ndarray:
        return t if self.frame is None else self.frame.from_prior(t)

    def _model(self) -> Model:
        grid = self.run.grid
        residuals, quantity = self.split(self.run.values)
        count, surpluses = residuals.shape[1], grid.surpluses(np.hstack([residuals, quantity]))

        def model(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            u = self._own(t)
            if self.frame is None:
                values = grid.interpolate(surpluses, u)
            else:
                inside = (np.abs(u[:, self.frame.informed]) < RADIUS).all(axis=1)
                values = np.zeros((len(t), surpluses.shape[1]))
                values[inside] = grid.interpolate(surpluses, u[inside])
                values[~inside, :count] = np.inf
            return values[:, :count], values[:, count:]

        return model


def posterior_mean(
    budget: Budget, split: Model, tolerances: Tolerances, decay: np.ndarray | str | None
) -> tuple[Outcome, str]:
    """The log evidence, less the likelihood's constant, and the means; and the method used."""
    priors = budget.solves.priors
    run = Run(budget, priors.rules, decay)

    def log_likelihood(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals, quantity = split(values)
        return -(residuals**2).sum(axis=1, keepdims=True) / 2, quantity

    goal = Ratios(log_likelihood, tolerances)
    allowance = min(budget.left, 100 + 10 * priors.dim**2)
    outcome = run.advance(goal, allowance, give_up=lambda: goal.contrast > MILD)
    exhausted = budget.left < 8 * priors.dim and outcome.problem == OUT_OF_BUDGET
    if not outcome.problem or not np.isfinite(outcome.error).all() or exhausted:
        return outcome, DIRECT
    best = _interpolate(Interpolated(run, priors, split, None), budget, tolerances)
    outcome = best.finish(tolerances)
    if outcome.problem == NEAR_ZERO:
        # The tolerance came from a rough mean. Now there is a precise one.
        best.refine(tolerances, budget.left)
        outcome = best.finish(tolerances)
    return outcome, best.method


def _interpolate(whole: Interpolated, budget: Budget, tolerances: Tolerances) -> Interpolated:
    """Refine the interpolant over the prior and, if that is slow, one around the mode by turns."""
    allowance = 200 + 20 * whole.priors.dim + 2 * min(whole.priors.dim, 32) ** 2
    rivals, failure = [whole], None
    try:
        whole.resolve(min(allowance, budget.left // 2))
        if whole.resolved and not whole.refine(tolerances, min(allowance, budget.left)).problem:
            return whole
    except NotFiniteError as error:
        # The far reaches of the prior need not be solvable if the posterior is elsewhere.
        rivals, failure = [], error
    modes = whole.modes if whole.resolved and not failure else true_modes(budget, whole.split)
    # Along a ridge through many weak parameters, a local interpolant has no less to cover.
    enough = whole.priors.dim / 4 if whole.resolved and not failure else 1
    affordable = budget.left > 4 * whole.priors.dim + 50
    if len(modes) == 1 and len(modes[0].informed()) >= enough and affordable:
        frame = Frame(whole.priors, modes[0], modes[0].informed(), width=1.3)
        run = Run(lambda u: budget(frame.to_prior(u)[0]), frame.rules)
        rivals.insert(0, Interpolated(run, whole.priors, whole.split, frame))
        rivals[0].resolve(min(allowance, budget.left))
    elif failure:
        raise failure

    while True:
        before = budget.left
        for rival in rivals:
            if not rival.resolved:
                rival.resolve(min(allowance, budget.left) // 2)
            outcome = rival.refine(tolerances, min(allowance, budget.left))
            if not outcome.problem:
                if rival.resolved:
                    return rival
                rival.outcome = outcome._replace(problem=OUT_OF_BUDGET)
        rivals.sort(key=lambda rival: (not rival.resolved, _lag(rival)))
        if budget.left == before or rivals[0].outcome.problem != OUT_OF_BUDGET:
            return rivals[0]
        rivals = [rival for rival in rivals if _lag(rival) <= 100 * _lag(rivals[0])]
        allowance *= 3


def _lag(rival: Interpolated) -> float:
    return float(rival.outcome.error[0] + np.max(rival.outcome.error / (rival.pilot.spread + 1)))


def true_modes(budget: Budget, split: Model) -> list[Mode]:
    """Search the forward map itself, from the best prior draws; harder if the fit is poor."""
    priors = budget.solves.priors
    if budget.left < 256:
        return []
    z = np.vstack([np.zeros(priors.dim), 0.8 * prior_draws(priors.dim, 127)])
    residuals = split(budget(priors.from_normal(z)))[0]
    starts = z[np.argsort(energies(residuals, z))]
    affordable: Callable[[int], bool] = lambda count: count <= budget.left  # noqa: E731
    descend = partial(find_modes, lambda t: split(budget(t))[0], priors, affordable=affordable)
    count = int(np.clip(64 // priors.dim, 2, 12))
    modes = descend(starts[:count])
    freedom = residuals.shape[1] + priors.dim
    if not modes or 2 * modes[0].energy > freedom + 5 * np.sqrt(2 * freedom):
        modes = heaviest(modes + descend(starts[count : 4 * count]))
    return modes
