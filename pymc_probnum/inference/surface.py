"""A model's tempered log-densities, and how to go up one."""

from contextlib import suppress
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.ir import Unsupported
from pymc_probnum.model_graph.coordinates import Coordinates, is_discrete
from pymc_probnum.model_graph.log_density import compile_unchecked, gradient_graph
from pymc_probnum.model_graph.native import native_function

from .lbfgs import Density, Effort, Optimum, along_walls, lbfgs, tethered, with_data
from .tempering import Stage

type Tether = tuple[np.ndarray, np.ndarray]  # an anchor, and the stiffness along each entry

POSTERIOR = Stage()

_QUICK_TO_MAKE = Mode("py", "fast_compile").including("ode_gradients")
# Calls that are interpreted before each kind of compiling pays. Counts keep a search repeatable.
_BEFORE_KERNEL, _BEFORE_NUMBA = 100, 6000
_COMPILED_ALLOWANCE = 15_000


class Surface:
    """The log-density `logp`, a graph of the coordinates' variables, of `stage` and of `extras`.

    With no `mode`, it is interpreted until it has been called often enough to repay compiling.

    Attributes:
        n_evaluations: How often the model has been solved.
        budget: How often a search may solve it, by default.
        allowances: How often in looking for a narrow mode, if no second one might hold mass: when
            all climbs end alike, and when they do not.
    """

    budget = 60_000  # about what NUTS takes for four chains on an easy posterior
    allowances = 5000, 5000

    def __init__(
        self,
        coordinates: Coordinates,
        logp: TensorVariable,
        inputs: list[TensorVariable],
        mode: Any,
    ) -> None:
        self._graph, self._is_interpreted = gradient_graph(coordinates, logp, inputs), mode is None
        if mode is None:
            with pytensor.config.change_flags(cxx=""):  # or folding a constant would compile C
                self._function = compile_unchecked(*self._graph, _QUICK_TO_MAKE)
        else:
            self._function = compile_unchecked(*self._graph, mode)
        self._has_discrete = any(map(is_discrete, coordinates.variables))
        self._n_calls = 0
        self._posterior: Density | None = None

    @property
    def n_evaluations(self) -> int:
        return self._n_calls

    def adopt(self, posterior: Density, tests: np.ndarray) -> None:
        """Use a sampler's compiled density and gradient, if it is the same at these points."""
        theirs = [with_data(posterior)(x)[0] for x in tests]
        if np.allclose(theirs, [*map(self.height, tests)], rtol=1e-4, atol=0.01):
            self._posterior, self.allowances = posterior, (_COMPILED_ALLOWANCE,) * 2

    def height(self, x: np.ndarray, stage: Stage = POSTERIOR) -> float:
        return self.near(x, stage)(x)[0]

    def near(self, x: np.ndarray, stage: Stage = POSTERIOR) -> Density:
        """A density that holds about `x`: here, everywhere."""
        if self._posterior and stage == POSTERIOR:
            return with_data(self._call_adopted)
        return with_data(self._call, np.array(stage, float))

    def ascend(
        self,
        x: np.ndarray,
        axes: np.ndarray,
        effort: Effort,
        stage: Stage = POSTERIOR,
        tether: Tether | None = None,
    ) -> Optimum:
        density = self.near(x, stage)
        return ascent(tethered(density, *tether) if tether else density, x, axes, effort)

    def _call_adopted(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        assert self._posterior is not None
        self._n_calls += 1
        return self._posterior(x)

    def _compile(self) -> None:
        if self._n_calls == _BEFORE_KERNEL:
            with suppress(Unsupported):
                self._function, self._is_interpreted = native_function(*self._graph), False
        elif not self._posterior:
            self._function, self._is_interpreted = compile_unchecked(*self._graph, None), False

    def _call(self, x: np.ndarray, *inputs: np.ndarray) -> tuple[float, np.ndarray]:
        self._n_calls += 1
        if self._n_calls in (_BEFORE_KERNEL, _BEFORE_NUMBA) and self._is_interpreted:
            self._compile()
        try:
            return self._function(x, *inputs)
        except IndexError:  # a discrete variable that is an index has left its support
            if not self._has_discrete:
                raise
            return -np.inf, np.zeros_like(x)


def ascent(density: Density, x: np.ndarray, axes: np.ndarray, effort: Effort) -> Optimum:
    return (along_walls if axes.ndim == 1 else lbfgs)(density, x, axes, effort)


def stage_input() -> TensorVariable:
    return pt.tensor("stage", dtype="float64", shape=(len(POSTERIOR),))
