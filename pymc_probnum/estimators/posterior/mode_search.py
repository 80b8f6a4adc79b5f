"""Where the descents to the modes start, and when there have been enough of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, islice, pairwise, permutations
from typing import NamedTuple

import numpy as np

from pymc_probnum.estimators.stopping import StopReason
from pymc_probnum.modes import Mode, heaviest, mass_shares

from .density import Posterior
from .gauss_newton import LinearisedMode, descend, iteration_cost
from .line_scan import scan_lines
from .qmc_importance import prior_draws

DEPTH = 35  # a mode whose log mass is this far below the best is below rounding
MAX_MODES = 256
HINTS = 4  # modes of a poor interpolant, from which the forward map is searched too
UNSEEN_SAFETY = 3.0
EXTENT = 8  # of a mode, in its standard deviations
ROUNDED_PRECISION = 1e24  # a mode this narrow is shaped by rounding errors
MAX_BATCH, MAX_BATCHES, EARLY_BATCHES = 256, 12, 3
TYPICAL_ITERATIONS = 20
CROSSOVERS = 4  # for each fresh start
SURROGATE_POOL, EXACT_POOL = 1024, 128  # prior draws, among which the first starts are chosen
SURROGATE_EFFORT = 400_000  # points
SHELLS = (0, 8, 16, 32, 64)  # distances into the prior's tails, in normal scores
FIRST_SHELL_POINTS, SHELL_POINTS = 16, 64  # on each ray
OBLIQUE_RAYS = 16
LEAST_REACH, FULL_REACH = 4, 8  # of the lines through a mode, in normal scores
LEAST_STARTS, MOST_STARTS = 8, 64  # from the peaks of one scan
MANY_MODES = 8
NEAR_ALIASES = 2  # that may fit about as well as a mode which stands out
CLEAR_LEAD = 10  # in the log-likelihood
FIRST_SCREEN, SCREEN_WIDTH = 1024, 1.25  # draws from a wider prior, for what lies off the lines
MAX_PERMUTED = 6


class FoundModes(NamedTuple):
    """The modes that hold any mass, heaviest first, and the share that others may hold.

    That share is Good and Turing's estimate: the mass of the modes that only one descent reached.
    """

    modes: list[LinearisedMode]
    unseen: float

    @property
    def shares(self) -> np.ndarray:
        return mass_shares(self.modes)


class ModeSearch:
    """Descents that evaluate at most `allowance` points, and how many reached each mode."""

    def __init__(self, posterior: Posterior, allowance: int) -> None:
        def evaluate(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            self.left -= len(t)
            return posterior.evaluate(t)

        self.posterior, self.dim = posterior.through(evaluate), posterior.priors.dim
        self.left = allowance
        self.hits: Counter[LinearisedMode] = Counter()
        self.cut_short = False
        self._followed: LinearisedMode | None = None  # the best, when lines were last scanned

    def result(self) -> FoundModes:
        if not self.hits:
            return FoundModes([], 1.0)
        modes = sorted(self._heavy(), key=lambda mode: -mode.log_mass)
        left_out = mass_shares(modes)[MAX_MODES:].sum()
        unseen = 1.0 if self.cut_short else self._unseen() + left_out
        return FoundModes(heaviest(modes[:MAX_MODES], DEPTH), unseen)

    def confirm(self, modes: Sequence[LinearisedMode]) -> None:
        """Take these as found, and as no evidence that others remain."""
        self.hits.update([*modes, *modes])

    def descend(self, starts: np.ndarray) -> list[LinearisedMode]:
        starts = starts[: self.left // iteration_cost(self.dim)]
        ends = descend(self.posterior, starts, list(self.hits), lambda: self.left)
        self.hits.update(ends)
        return ends

    def multistart(self, pool: int, batch: int, width: float) -> Iterator[None]:
        """Descend from ever larger batches of starts, until every mode has been reached twice.

        The first holds the best of `pool` prior draws. All hold draws from a prior that is `width`
        times as wide, since a light mode can lie where the prior seldom reaches. It pauses after
        each batch, so that other searches can have a turn.
        """
        if self.left < 2 * max(pool, iteration_cost(self.dim)):
            self.cut_short = True
            return
        z = np.vstack([np.zeros(self.dim), prior_draws(self.dim, pool - 1)])
        ranked = z[np.argsort(-self.posterior.logp(z))]
        rng, used = np.random.default_rng(0), batch // 2
        self.descend(np.vstack([ranked[:used], width * z[:used]]))
        self.descend(-self._best().x[None])  # a symmetry of sign is the commonest kind
        for attempt in range(MAX_BATCHES):
            yield
            modes = self._heavy()
            too_many = len(modes) > MAX_MODES or len(self.hits) > 2 * MAX_MODES
            if too_many or self.left < TYPICAL_ITERATIONS * batch * iteration_cost(self.dim):
                break
            if self._unseen():
                # Where modes multiply, as with one sign for each parameter, mixing the coordinates
                # of those known leads straight to the rest.
                count = CROSSOVERS * batch if len(modes) > 2 and self.dim > 1 else 0
                parents = rng.integers(len(modes), size=(count, self.dim))
                others = np.array([mode.x for mode in modes])[parents, np.arange(self.dim)]
            elif attempt < 2 and 1 in self.hits.values() and self._best().may_be_outdone:
                others = ranked[used : used + batch]
            else:
                break
            fresh = width * prior_draws(self.dim, used + batch)[used:]
            self.descend(np.vstack([fresh, others]))
            used, batch = used + batch, min(2 * batch, MAX_BATCH)

    def explore_tails(self) -> None:
        """If the fit may be poor, look for a better one along rays into the prior's tails."""
        for _ in range(self.dim + 1):
            if not self.hits or not (best := self._best()).may_be_outdone:
                return
            self.confirm(self.descend(self._along_rays(best)[: np.clip(128 // self.dim, 2, 48)]))
            if self._best().log_mass < best.log_mass + 1:
                return
            self.confirm(self.descend(-self._best().x[None]))

    def follow_winding(self) -> None:
        """Seek modes too sharp for any start, as of a frequency, on lines through the best mode.

        If the map winds, and no fit stands out from the chance ones, the true mode is still unseen.
        """
        if not self.hits or self._best() is self._followed:
            return
        if not self._best().may_be_outdone and len(self.hits) <= MANY_MODES:
            return
        ends: list[LinearisedMode] = []
        is_winding, is_complete = self._scan_lines(ends)
        if is_winding and self.dim > 1:
            self._screen_prior(ends)
            ends += self.descend(self._relabellings(self._best()))
        # In one dimension the line is everything.
        is_exhaustive = is_complete and self.dim == 1
        if is_winding and not (is_exhaustive or self._stands_out()):
            self.cut_short = True
        else:
            self.confirm(ends)
        self._followed = self._best()

    def _scan_lines(self, ends: list[LinearisedMode]) -> tuple[bool, bool]:
        """Adds to `ends`. Says if the map winds, and if the lines were followed all the way."""
        is_winding, reach = False, 0
        while reach < self._needed_reach(is_winding):
            best = self._best()
            scan = scan_lines(self.posterior, best, reach, self.left * 2 // 3)
            is_winding |= scan.is_winding
            count = int((scan.heights > best.logp + 1).sum())
            if is_winding:
                count = max(int((scan.heights > best.logp - DEPTH).sum()), LEAST_STARTS)
            ends += self.descend(scan.peaks[: min(count, MOST_STARTS // self.dim + 1)])
            have_moved = self.dim > 1 and self._best().log_mass > best.log_mass + 1
            if not (scan.is_complete or have_moved):
                return is_winding, False
            reach = 0 if have_moved else reach + 1
        return is_winding, True

    def _needed_reach(self, is_winding: bool) -> float:
        if is_winding and self._stands_out():
            # An alias of a heavy mode can lie just beyond it.
            farthest = np.abs([mode.x for mode in self._heavy()]).max()
            return np.clip(farthest + 1, LEAST_REACH, FULL_REACH)
        return FULL_REACH if is_winding and self.dim == 1 else LEAST_REACH

    def _screen_prior(self, ends: list[LinearisedMode]) -> None:
        """Descend from the best of ever more draws, until a fit stands out. Adds to `ends`."""
        used, count = 0, FIRST_SCREEN
        while count < self.left * 2 // 3 and not (used and self._stands_out()):
            best, z = self._best(), SCREEN_WIDTH * prior_draws(self.dim, used + count)[used:]
            logp = np.concatenate([*map(self.posterior.logp, np.split(z, count // FIRST_SCREEN))])
            ends += self.descend(z[np.argsort(-logp)[: 2 * LEAST_STARTS]])
            if self._best().log_mass > best.log_mass + 1:
                self._scan_lines(ends)
            used, count = used + count, min(2 * count, 4 * FIRST_SCREEN)

    def _stands_out(self) -> bool:
        """Whether the best fit leads the chance ones by more than they differ among themselves.

        Those reached once are a sample of the modes that remain, and so are all but the very best
        of the rest. One with the same predictions is no rival.
        """
        best = self._best()
        rivals = [mode for mode in self.hits if not mode.predicts_like(best)]
        lags = best.log_likelihood - np.array([mode.log_likelihood for mode in rivals])
        is_single = np.array([self.hits[mode] == 1 for mode in rivals], bool)
        if not (best.may_be_outdone and is_single.any()):
            return True
        lead = np.r_[lags[is_single], np.sort(lags)[NEAR_ALIASES:]].min()
        return bool(lead > max(CLEAR_LEAD, np.median(lags) - lead))

    def _relabellings(self, mode: LinearisedMode) -> np.ndarray:
        """The points of some weight at which the mode's parameters have changed places."""
        priors, axes = self.posterior.priors, mode.informed()
        orders = list(permutations(axes)) if len(axes) <= MAX_PERMUTED else _swaps(axes)
        orders = orders[1 : self.left // 2]
        if not orders:
            return np.empty((0, self.dim))
        x = priors.parameters(priors.from_normal(np.tile(mode.x, (len(orders), 1))))
        x[:, axes] = x[0][np.array(orders)]
        z = priors.to_normal(priors.reference(x[priors.contains(x)]))
        return z[self.posterior.logp(z) > mode.logp - DEPTH] if len(z) else z

    def _along_rays(self, mode: LinearisedMode) -> np.ndarray:
        """The peaks of the likelihood along rays, best first.

        A ray moves one parameter of the mode, or all from the prior's centre. It goes on to the
        next shell only while it fits about as well as the mode or has not come as far, since a
        solver may be slow or fail out there.
        """
        unbounded = ~self.posterior.priors.flat
        axes = np.eye(self.dim)[unbounded]
        oblique = prior_draws(self.dim, OBLIQUE_RAYS)[: 4 * max(len(axes) - 1, 0)] * unbounded
        oblique /= np.linalg.norm(oblique, axis=1, keepdims=True)
        directions = np.vstack([axes, -axes, oblique])
        origins = np.where(directions == 0, mode.x, 0.0)
        # About the mode's log-likelihood, had its residuals been a quarter larger.
        least_fit = mode.log_likelihood - mode.residuals @ mode.residuals / 4 - 2
        peaks, heights = [np.empty((0, self.dim))], [np.empty(0)]
        for inner, outer in pairwise(SHELLS):
            if not len(origins):
                break
            count = SHELL_POINTS if inner else FIRST_SHELL_POINTS
            count = min(count, self.left // len(origins))
            if count < FIRST_SHELL_POINTS / 4:
                self.cut_short = True
                break
            distances = np.linspace(inner, outer, count + 1)[1:, None]
            z = origins[:, None] + distances * directions[:, None]
            logp = self.posterior.logp(z)
            fits = logp + (z**2).sum(axis=-1) / 2
            padded = np.pad(fits, ((0, 0), (1, 1)), constant_values=(np.inf, -np.inf))
            is_peak = (fits > padded[:, :-2]) & (fits >= padded[:, 2:])
            peaks.append(z[is_peak])
            heights.append(logp[is_peak])
            # Beyond this radius even a perfect fit has less density than the mode.
            worthwhile = outer**2 / 2 < DEPTH - mode.logp
            promising = fits[:, count // 2 :].max(axis=1) > least_fit
            going = worthwhile & (promising | (np.abs(directions @ mode.x) > outer))
            origins, directions = origins[going], directions[going]
        return np.vstack(peaks)[np.argsort(-np.concatenate(heights))]

    def _best(self) -> LinearisedMode:
        return max(self.hits, key=lambda mode: mode.log_mass)

    def _heavy(self) -> list[LinearisedMode]:
        floor = self._best().log_mass - DEPTH
        return [mode for mode in self.hits if mode.log_mass >= floor]

    def _unseen(self) -> float:
        modes = self._heavy()
        return float(mass_shares(modes) @ [self.hits[mode] == 1 for mode in modes])


def _swaps(axes: np.ndarray) -> list[tuple]:
    """The identity, and each exchange of two axes."""
    pairs = [{}, *({a: b, b: a} for a, b in combinations(axes[:MOST_STARTS], 2))]
    return [tuple(pair.get(axis, axis) for axis in axes) for pair in pairs]


def unusable(posterior: Posterior, modes: list[LinearisedMode]) -> StopReason | None:
    """Why these modes are artefacts of floating point, if they are."""
    if not all(_has_quantiles(posterior, mode) for mode in modes):
        return StopReason.BEYOND_PRIOR
    if posterior.likelihood.scaled and modes[0].precision.max() > ROUNDED_PRECISION:
        return StopReason.EXACT_FIT
    return None


def _has_quantiles(posterior: Posterior, mode: LinearisedMode) -> bool:
    """Whether the priors' quantiles are known all over this mode, those of the noise included."""
    sd = mode.standard_deviations()
    covered = posterior.priors.covers(mode.x + np.copysign(EXTENT * sd, mode.x))
    for group, scale in zip(posterior.likelihood.scaled, mode.noise_levels, strict=True):
        score = scale.score + np.copysign(EXTENT * scale.score_sd, scale.score)
        covered &= group.table.scale.priors.covers(score[None])
    return covered


def unseen_error(posterior: Posterior, modes: list[LinearisedMode], share: float) -> np.ndarray:
    """The effect on the log evidence and the means of unseen modes with `share` of the mass."""
    if not share:
        return np.zeros(1 + posterior.quantities)
    return UNSEEN_SAFETY * share * np.r_[1, quantity_range(posterior, modes)]


def quantity_range(posterior: Posterior, modes: list[LinearisedMode]) -> np.ndarray:
    """How far the quantity varies over the modes, and over a standard deviation of the heaviest."""
    root = np.linalg.inv(np.linalg.cholesky(modes[0].precision))
    z = np.vstack([[mode.x for mode in modes], modes[0].x + root])
    quantity = posterior(posterior.priors.from_normal(z))[1]
    within = np.linalg.norm(quantity[len(modes) :] - quantity[0], axis=0)
    return np.ptp(quantity[: len(modes)], axis=0) + within


def search_surrogate(posterior: Posterior, hints: Sequence[Mode] = ()) -> FoundModes:
    """Search an interpolant over the prior, from many starts and from where `hints` lie."""
    search = ModeSearch(posterior, SURROGATE_EFFORT)
    if hints:
        search.descend(np.array([mode.x for mode in hints]))
        search.confirm(list(search.hits))
    list(search.multistart(SURROGATE_POOL, int(np.clip(512 // search.dim, 2, 128)), width=2.0))
    return search.result()


def search_exact(posterior: Posterior, allowance: int, hints: Sequence[Mode] = ()) -> FoundModes:
    """Search the forward map itself, from a few starts and from where `hints` lie."""
    search = ModeSearch(posterior, allowance)
    if hints:
        search.descend(np.array([mode.x for mode in hints]))
    batches = search.multistart(EXACT_POOL, int(np.clip(64 // search.dim, 4, 12)), width=1.0)
    # Chance fits without end would take the whole allowance, so look for a sharp one early.
    list(islice(batches, EARLY_BATCHES))
    search.follow_winding()
    list(batches)
    search.explore_tails()
    search.follow_winding()
    return search.result()


def search_beyond(posterior: Posterior, allowance: int, found: FoundModes) -> FoundModes:
    """Add the forward map's modes in places that an interpolant's nodes and probes passed over."""
    search = ModeSearch(posterior, allowance)
    search.confirm(found.modes)
    if found.modes[0].fits_poorly:
        if allowance < EXACT_POOL:
            return FoundModes(found.modes, 1.0)
        z = prior_draws(search.dim, EXACT_POOL)
        logp = search.posterior.logp(z)
        search.confirm(search.descend(z[logp > found.modes[0].logp + 1]))
    search.explore_tails()
    modes, unseen = search.result()
    return FoundModes(modes, max(unseen, found.unseen))
