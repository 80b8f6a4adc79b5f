"""One sequence of importance samples, for all measurements whose posteriors it covers."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.estimators.measurements import CHUNK, Measurements
from pymc_probnum.estimators.posterior.density import Posterior
from pymc_probnum.estimators.posterior.mode_search import FoundModes, unseen_error, unusable
from pymc_probnum.estimators.posterior.qmc_importance import (
    MAX_PROPOSAL_MODES,
    MixtureProposal,
    WeightedSums,
    pilot_run,
)
from pymc_probnum.estimators.posterior.tempering import UNSEEN_BY_PARTICLES, temper
from pymc_probnum.estimators.sparse_grid.criteria import ArrayMap

from .row_means import RowMeans

WIDTHS = (1.7, 5.0)  # of the proposals, which must cover other measurements' posteriors too
DECIDING_RULE, MIN_SHARED_EFFECTIVE = 3, 60  # with fewer effective draws, a row lies elsewhere
MAX_DRAWS = 2**19


class SharedSamples:
    """Ever longer runs of importance samples, drawn around the modes of a few measurements.

    `searched` holds those measurements' posteriors, each with its modes.
    """

    def __init__(
        self, budget: Budget, solve: ArrayMap, searched: list[tuple[Posterior, FoundModes]]
    ) -> None:
        self.budget, self.solve = budget, solve
        each = MAX_PROPOSAL_MODES // len(searched)
        modes = [mode for _, found in searched for mode in found.modes[:each]]
        self.proposal = MixtureProposal(budget.solves.priors, modes, WIDTHS)
        self.overlooked = [self._overlooked(*pair, each) for pair in searched]
        self.batches: list[tuple[np.ndarray, np.ndarray]] = []

    def fill(
        self, data: Measurements, rows: np.ndarray, which: np.ndarray, means: RowMeans
    ) -> list:
        """Fill in `means` at the places `which`. Returns those whose posterior lies elsewhere."""
        elsewhere, quantities = [], means.value.shape[2]
        step = max(CHUNK // max(16 * self.proposal.width, 16 * quantities) // 4, 1)
        for i in range(0, len(which), step):
            part = which[i : i + step]
            sums = WeightedSums(len(part), quantities)
            for rule, (logs, values) in enumerate(self._rules()):
                outputs, quantity = self.budget.solves.unpack(values)
                if rule == 0:
                    origin = np.median(quantity, axis=0)
                for j in range(0, len(logs), 16 * self.proposal.width):
                    piece = slice(j, j + 16 * self.proposal.width)
                    total = logs[piece, None] + data.log_likelihoods(outputs[piece], rows[part])
                    sums.add(total, quantity[piece] - origin, self.proposal.components)
                value, error = sums.estimate()
                value, error = value[None, :, 1:] + origin, error[None, :, 1:]
                effects = [effect(sums.count)[1 : 1 + quantities] for effect in self.overlooked]
                unseen = np.max(effects, axis=0)
                means.offer(part, value, error + unseen, np.array([sums.count]))
                # More draws do nothing for the mass that the proposal overlooks.
                going = ~means.met[-1, part] & (error[0] >= unseen / 3).any(axis=1)
                if rule == DECIDING_RULE:
                    lost = going & (sums.effective_size() < MIN_SHARED_EFFECTIVE)
                    elsewhere += part[lost].tolist()
                    going &= ~lost
                part = part[going]
                sums.keep(going)
                if not len(part):
                    break
        return elsewhere

    def _overlooked(
        self, exact: Posterior, found: FoundModes, used: int
    ) -> Callable[[int], np.ndarray]:
        """Maps a number of draws to the effect of the mass that they overlook in one posterior."""
        if unusable(exact, found.modes):
            return lambda _: np.full(1 + exact.quantities, np.inf)
        is_cheap = self.solve is not self.budget
        posterior = exact.through(lambda t: exact.split(self.solve(t))) if is_cheap else exact
        share = found.unseen + found.shares[used:].sum()
        error = unseen_error(posterior, found.modes, share)
        if not is_cheap or (pilot := pilot_run(posterior, found.modes)).is_efficient:
            return lambda _: error
        if (particles := temper(posterior)) is None or not particles.error[0] < np.inf:
            return lambda _: error + pilot.error
        error = unseen_error(posterior, found.modes, min(found.unseen, UNSEEN_BY_PARTICLES))
        return cache(
            lambda draws: error + particles.overlooked(self.proposal, draws, particles.value)
        )

    def _rules(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield from self.batches[:]
        while True:
            stop = 16 << len(self.batches)
            start = stop // 2 if self.batches else 0
            count = (stop - start) * self.proposal.width
            affordable = self.solve is not self.budget or count <= self.budget.left
            wide = max(self.proposal.priors.dim, self.budget.solves.width, 32) / 32
            wide *= max(self.proposal.components / 16, 1)
            if not affordable or (self.batches and 2 * count * wide > MAX_DRAWS):
                return
            t, logs = self.proposal.draw(start, stop)
            self.batches.append((logs, self.solve(t)))
            yield self.batches[-1]
