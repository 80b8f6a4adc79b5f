"""The loop: find the modes, learn the error or go a level finer, sample, and check."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph import Apply

from pymc_probnum.diagnostics.solver_check import Reference, chain_trouble, judge
from pymc_probnum.diagnostics.solver_check.chains import MIN_ESS, Trouble
from pymc_probnum.diagnostics.solver_check.reference import NoFinerLevel
from pymc_probnum.forward import ForwardModel
from pymc_probnum.ode.methods import Auto, FixedStep
from pymc_probnum.ode.model import ODE
from pymc_probnum.workers import OutOfTimeError, unhurried

from .accurate import WIDEST_GAP, AccurateSolver
from .learner import Learner
from .level import Level
from .mixture import Run, mixed
from .modes import Modes
from .progress import Progress
from .sampler import Sampler
from .space import PointLayout

_LEVELS = 5
_AMPLE_ESS = 400
_CHECKED = 40  # draws, unless the case is close
_FINAL = (None, "chains", "modes", "reference")  # no finer level would change these
_STRAYED = (
    "Not reliable. The chains left a mode that may hold mass, and never came back. Print "
    "pmp.find_start() with a fine discretisation, and sample each mode under a prior of its own."
)


@dataclass(frozen=True)
class JudgedFit:
    """A fit, and what is known of it. `cause` is as a `SolverCheck`'s: None if it is reliable."""

    fit: xr.DataTree
    level: Level
    verdict: str = ""
    cause: str | None = "budget"

    def repeats(self, earlier: "JudgedFit | None") -> bool:
        """Whether a fault that is not the solver's error has outlasted a change of solver."""
        if earlier is None or earlier is self:
            return False
        return self.cause == earlier.cause != "solver"


class PosteriorSearch:
    """For the posterior of the equations in the model of `space`.

    No choice depends on a timing, so a seed fixes the result unless the budget ends first.

    Args:
        learnt: The marks whose error is learnt, or None to sample the model as it is written.
    """

    def __init__(
        self,
        space: PointLayout,
        learnt: Sequence[Apply] | None,
        keywords: Mapping[str, Any],
        progress: Progress,
        rng: np.random.Generator,
    ) -> None:
        self._space, self._learnt, self._keywords = space, learnt, keywords
        self._progress, self._rng = progress, rng
        self.reference = Reference(space.model)
        self.solver = AccurateSolver(space, self.reference, learnt or (), progress)
        self._level = cache(self._build)
        self._latest: JudgedFit | None = None
        self._modes: Modes | None = None
        self._lead: np.ndarray | None = None  # the draws at which learning stopped

    def run(self, draws: int) -> JudgedFit:
        self._draws, outcome = draws, None
        try:
            for depth in range(_LEVELS):
                if (level := self._level(depth)) is None:
                    break
                earlier, outcome = outcome, self._at(level, depth) or outcome
                if not (outcome and outcome.cause in _FINAL) and level.is_held_back():
                    self._progress.say("No polynomial follows the solver; using it directly.")
                    outcome = self._at(self._build(depth, False) or level, depth) or outcome
                if outcome and (outcome.cause in _FINAL or outcome.repeats(earlier)):
                    break
        except OutOfTimeError:
            outcome = self._latest
        assert outcome is not None  # the last level is never given up
        return outcome

    def _build(self, depth: int, interpolates: bool = True) -> Level | None:
        """The user's solvers, then somewhat better ones, then the reference's sequence."""
        if not (depth or self._learnt):
            return Level(self._space, None, ())
        if self._learnt is None:
            return None
        learnt = {mark.op.forward for mark in self._learnt}

        def swap(forward: ForwardModel) -> ForwardModel:
            if depth >= 2:
                return self.reference.at(depth - 1)(forward)
            # Beside an error that is being learnt, any other must be negligible from the start.
            return _improved(forward) if depth or (learnt and forward not in learnt) else forward

        try:
            return Level(self._space, swap, self._learnt, interpolates) if depth < _LEVELS else None
        except ValueError:  # past a size limit
            if depth:
                return None
            raise

    def _at(self, level: Level, depth: int) -> JudgedFit | None:
        """The best that one level can do; None if it is given up before the chains are run."""
        if (prepared := self._prepared(level, depth)) is None:
            return None
        modes, sampler = prepared
        level, runs = sampler.level, list[Run]()
        for mode in modes.major:
            if any(modes.is_visited(mode, run.points) for run in runs):
                continue
            if runs:
                self._progress.say(f"Another mode holds about {mode.mass:.0%} of the mass.")
            if (runs or modes.is_revised) and self._is_too_coarse(level, depth, modes, mode):
                return None
            outcome = self._in_mode(sampler, modes, mode, depth)
            if outcome is None or outcome.cause:
                return outcome
            points = self._space.points(outcome.fit)
            if modes.has_strayed(mode, points):
                self._lead = None  # a finer level may hold the chains where a learnt one cannot
                return replace(
                    outcome, verdict=_STRAYED, cause="solver" if level.solves else "modes"
                )
            runs.append(Run(mode, outcome.fit, points, level.learnt_so_far()))
            self._latest = replace(outcome, cause="budget")
        assert outcome is not None
        if len(runs) > 1:
            solver = None if self._learnt is None else self.solver
            fit, is_sound, remark = mixed(runs, modes, level, solver, self._rng)
            verdict = f"{outcome.verdict} {remark}" if is_sound else f"Not reliable. {remark}"
            outcome = JudgedFit(fit, level, verdict, None if is_sound else "modes")
        if outcome.cause:
            return outcome
        if not modes.is_confirmed:
            return replace(outcome, verdict=f"Not reliable. {modes.caveat}", cause="modes")
        return replace(outcome, verdict=f"{outcome.verdict} {modes.caveat}")

    def _prepared(self, level: Level, depth: int) -> tuple[Modes, Sampler] | None:
        """The modes, and what samples them. None if the level is plainly too coarse."""
        if self._modes and (self._lead is not None or self._modes.is_revised):
            self._progress.say(f"Going on with {level.description}.")
            return self._modes, Sampler(level, self._keywords, self._progress)
        self._progress.say(f"Finding the modes with {level.description}.")
        try:
            self._modes = modes = Modes(level.uncorrected, self._space, self._progress, self._rng)
        except ValueError:  # as when a step is unstable everywhere
            if depth or not self._level(1):
                raise
            return None
        if self._is_too_coarse(level, depth, modes, modes.major[0]):
            return None
        if level.solves and not depth and self._is_adequate_as_written(modes):
            level = Level(self._space, None, ())
        sampler = Sampler(level, self._keywords, self._progress)
        modes.sweep(sampler.density())
        if self._learnt is not None:
            modes.revise(self.solver, max(depth - 1, 1) if depth else 0)
        return modes, sampler

    def _is_adequate_as_written(self, modes: Modes) -> bool:
        """Whether there is no error worth learning. A black box needs its surrogate even so."""
        if modes.is_of_black_box or len(modes.major) > 1:
            return False
        try:
            return self.solver.is_own_adequate(modes.draws(modes.major[0]))
        except (OutOfTimeError, NoFinerLevel):
            return False

    def _is_too_coarse(self, level: Level, depth: int, modes: Modes, mode: Any) -> bool:
        """Whether a level that learns nothing should give way to the next, before it is sampled."""
        if level.solves or self._learnt is None:
            return False
        try:
            gap = self.solver.gap_among(level, modes.draws(mode))
        except OutOfTimeError:  # some draws are owed
            return False
        self._progress.say(f"Its error could move a mean by {gap:.2g} sd.")
        # If no levels agree, as in chaos, finer ones would only take longer to say so.
        can_improve = self.reference.converged or not depth
        return gap > self.solver.tolerance and can_improve and bool(self._level(depth + 1))

    def _in_mode(self, sampler: Sampler, modes: Modes, mode: Any, depth: int) -> JudgedFit | None:
        level, starts = sampler.level, modes.starts(mode)
        pilot = partial(self._pilot, sampler)
        try:
            if level.solves:
                learner = Learner(level, self.solver, pilot, depth + 1)
                if self._lead is not None:
                    learner.begin(self._lead, self._lead, are_accurate=True)
                else:
                    learner.begin(starts, modes.draws(mode), modes.is_revised)
                outcome = self._by_learning(sampler, learner, depth)
                self._lead = learner.points if len(modes.major) == 1 else None
                return outcome
            return self._checked(sampler, starts)
        except OutOfTimeError:
            if self._latest is None:  # some draws are owed
                with unhurried():
                    pilot(self._draws, starts)
            raise

    def _by_learning(self, sampler: Sampler, learner: Learner, depth: int) -> JudgedFit | None:
        outcome = None
        first = self.solver.tolerance
        for tolerance, enough in (first, self.solver.worth_checking), (first / 3, 0):
            gap = learner.until(tolerance, enough)
            if gap > (tolerance if outcome else WIDEST_GAP) and self._level(depth + 1):
                break
            outcome = self._checked(sampler, learner.points)
            if outcome.cause not in ("solver", "undecided") or gap > max(tolerance, enough):
                break
            learner.points = self._space.points(outcome.fit)
        return outcome

    def _pilot(self, sampler: Sampler, draws: int, starts: np.ndarray) -> np.ndarray:
        fit = sampler.pilot(draws, starts, self._rng)
        # Whole chains are worth more than a pilot, but not if they are of a coarser level.
        if not (self._latest and self._latest.verdict and self._latest.level is sampler.level):
            self._latest = JudgedFit(fit, sampler.level)
        self._progress.require_time()
        return self._space.points(fit)

    def _checked(self, sampler: Sampler, starts: np.ndarray) -> JudgedFit:
        level = sampler.level
        fit, trouble = self._mixed_well(sampler, starts)
        self._progress.say("Checking against the converged solver.")
        sampled = None if level.is_own else level.model
        seed, move = int(self._rng.integers(2**31)), self._learnt is None
        check = judge(
            fit,
            self.reference,
            sampled=sampled,
            draws=_CHECKED,
            move=move,
            random_seed=seed,
            **self._progress.as_keywords(),
        )
        cause = None if check.reliable else check.cause
        if cause == "chains" and trouble and trouble.kind == "frozen":
            cause = "gradient"  # which a finer solver may cure
        self._latest = JudgedFit(fit, level, check.verdict)
        if cause:
            self._progress.say(check.verdict)
        return JudgedFit(fit, level, check.verdict, cause)

    def _mixed_well(
        self, sampler: Sampler, starts: np.ndarray
    ) -> tuple[xr.DataTree, Trouble | None]:
        """Chains, run with more care for as long as they are in trouble and that might help."""
        level, effort, trouble = sampler.level, sampler.effort, None
        while True:
            self._progress.require_time()
            self._progress.say(
                f"{trouble.message} Sampling with more care." if trouble else "Sampling."
            )
            fit = sampler.chains(self._draws, starts, self._rng, effort)
            if not (trouble and self._progress.is_over):
                self._latest = JudgedFit(fit, level)
            if not level.is_own:
                level.record_density(fit)
            self._progress.require_time()
            # A learnt level's draws are cheap, so chance, too, is made to move its means little.
            least = _AMPLE_ESS if level.solves and not effort.tune else MIN_ESS
            if not (trouble := chain_trouble(level.model, fit, least)):
                return fit, None
            raised = effort.raised(trouble.kind)
            if raised is None or sampler.is_same(raised, effort):
                return fit, trouble
            effort, starts = raised, self._space.points(fit)


def _improved(forward: ForwardModel) -> ForwardModel:
    if isinstance(forward, ODE) and isinstance(forward.method, FixedStep):
        return forward.with_method(Auto())  # several times quicker than `refined()`
    return forward.refined()
