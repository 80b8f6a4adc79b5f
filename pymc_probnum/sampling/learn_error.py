"""The error that `sample` learns, as a model of its own."""

import warnings
from concurrent.futures import Executor
from typing import Any

import numpy as np
import pymc as pm
from pymc.util import get_random_generator

from pymc_probnum.diagnostics.solver_check import Reference
from pymc_probnum.model_graph.swap import is_randomised, unchanged
from pymc_probnum.workers import solving_on

from .accurate import AccurateSolver
from .learned_model import inflated
from .learner import MAX_SOLVES, MIN_SOLVES, Learner
from .level import LIMITS, Level, is_learnable
from .modes import Modes
from .preparation import outermost_marks, prepared
from .progress import Progress
from .sampler import Sampler
from .space import PointLayout


def learn_error(
    model: pm.Model | None = None,
    *,
    max_solves: int = MAX_SOLVES,
    executor: Executor | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> pm.Model:
    """A variance-inflated copy of a model, whose solver's error is learnt from accurate solves.

    Over the posterior, the error is regressed on the parameters. The regression is added to the
    solution, and the covariance of what it misses to the noise, so a gradient costs about as much
    as the coarse solver's. A `pm.Normal` likelihood becomes an `InflatedNormal`; under any other,
    the noise is sampled as `learned_error_noise`.

    The error holds near this posterior alone, so learn it again after changing the data. The copy
    raises if `pm.set_data` changes anything that the solve reads.

    Args:
        model: One that uses `solve()`; by default the model in context. It is left as it is.
        max_solves: At how many draws to solve accurately, at most. It stops sooner if the error
            has become negligible. With fewer, the posterior is wider.
        executor: Where the accurate solves run.
        random_seed: Fixes the result.
        progressbar: Whether to print each round's progress.
    """
    model = pm.modelcontext(model)
    if not isinstance(max_solves, int | np.integer) or max_solves < MIN_SOLVES:
        raise ValueError(
            f"`max_solves` is {max_solves!r}, but must be a whole number from {MIN_SOLVES}."
        )
    if is_randomised(model):
        raise ValueError(
            "The model has an InflatedNormal or a RandomSolution, which already stands for the "
            "solver's error. Give solve() to a plain likelihood instead."
        )
    model = prepared(model, model.deterministics, None, as_written=False)
    space = PointLayout(prepared(model, [], None, as_written=False))
    marks = outermost_marks(model.basic_RVs + model.potentials)
    if not all(is_learnable(space.model, mark) for mark in marks):
        raise ValueError(f"This error cannot be learnt. {LIMITS} Use pmp.sample instead.")
    progress, rng = Progress(None, is_shown=progressbar), get_random_generator(random_seed)
    level = Level(space, unchanged, marks)
    sampler = Sampler(level, {}, progress)

    def pilot(draws: int, starts: np.ndarray) -> np.ndarray:
        return space.points(sampler.pilot(draws, starts, rng))

    with solving_on(executor):
        solver = AccurateSolver(space, Reference(space.model), marks, progress)
        modes = Modes(level.uncorrected, space, progress, rng)
        modes.sweep(sampler.density())
        modes.revise(solver, 0)
        if len(modes.major) > 1:
            warnings.warn(
                f"The posterior has {len(modes.major)} modes, and the error is learnt in the "
                "heaviest alone. pmp.sample treats them all.",
                stacklevel=2,
            )
        learner = Learner(level, solver, pilot, max_solves=max_solves)
        learner.begin(modes.starts(modes.major[0]), modes.draws(modes.major[0]), modes.is_revised)
        learner.until(solver.tolerance)
        learner.finish()
    return inflated(model, {mark: (x, learner.misses(x)) for mark, x in level.solves.items()})
