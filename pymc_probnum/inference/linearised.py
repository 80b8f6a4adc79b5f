"""Climbing with no gradient: Levenberg and Marquardt's method, for any likelihood.

Only the black boxes are linearised, by differences. The rest of the model stays exact, so a step
costs one solve for each entry that a box reads, and a noise level or a prior costs none.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import walk
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise

from pymc_probnum.black_box import BlackBoxOp, has_black_box
from pymc_probnum.model_graph.coordinates import Coordinates
from pymc_probnum.model_graph.evaluate import batched
from pymc_probnum.model_graph.rewrite import substituted

from .lbfgs import Density, Effort, Optimum, tethered, with_data
from .surface import POSTERIOR, Surface, Tether, ascent
from .tempering import Stage

_DIFFERENCE = 2e-3  # of the prior's width: long, since an adaptive solver leaves a box rough
_STEPS_PER_ITERATION = 0.25  # a Gauss-Newton step is worth several of L-BFGS
_MAX_STEPS = 40
_MAX_RETREATS = 6
_LEAST_GAIN = 0.01
_INNER = Effort(60, 0.01)


class LinearisedSurface(Surface):
    """A `Surface` whose graph calls black boxes. `scales` are the prior's widths."""

    budget, allowances = 20_000, (400, 1600)

    def __init__(
        self,
        coordinates: Coordinates,
        logp: TensorVariable,
        stage: TensorVariable,
        scales: np.ndarray,
        mode: Any,
    ) -> None:
        vector, boxes = coordinates.vector, _outermost_boxes(logp, coordinates)
        self._vector, self._scales, self._n_points = vector, scales, 0
        self._outputs = batched(coordinates.model, coordinates.of_vector(boxes), [vector])
        centre, inputs, lines = vector.type(), [], {}
        for box in boxes:
            value, slopes = pt.tensor(dtype="float64", shape=box.type.shape), pt.dmatrix()
            line = value + ((vector - centre) @ slopes).reshape(value.shape, ndim=box.ndim)
            lines[box] = box.type.filter_variable(line.astype(box.dtype))
            inputs += [value, slopes]
        super().__init__(coordinates, substituted([logp], lines)[0], [stage, centre, *inputs], mode)

    @property
    def n_evaluations(self) -> int:
        return self._n_points

    def adopt(self, posterior: Density, tests: np.ndarray) -> None:
        """A sampler has only a surrogate, which holds near one mode."""

    def height(self, x: np.ndarray, stage: Stage = POSTERIOR) -> float:
        return self._linearised(x, stage, np.zeros(len(x), bool))(x)[0]

    def near(self, x: np.ndarray, stage: Stage = POSTERIOR) -> Density:
        return self._linearised(x, stage, self._scales > 0)

    def ascend(
        self,
        x: np.ndarray,
        axes: np.ndarray,
        effort: Effort,
        stage: Stage = POSTERIOR,
        tether: Tether | None = None,
    ) -> Optimum:
        moves = axes.reshape(len(x), -1).any(axis=1)
        metric = np.divide(1, self._scales**2, where=moves, out=np.zeros(len(x)))

        def density_at(x: np.ndarray, differenced: np.ndarray) -> Density:
            density = self._linearised(x, stage, differenced)
            return tethered(density, *tether) if tether else density

        def height(x: np.ndarray) -> float:
            return density_at(x, np.zeros_like(moves))(x)[0]

        best, damping = Optimum(x, height(x)), 0.0
        for _ in range(min(int(effort.max_iterations * _STEPS_PER_ITERATION), _MAX_STEPS)):
            if best.logp == -np.inf or effort.has_arrived(best.x):
                break
            density = density_at(best.x, moves)
            for _ in range(_MAX_RETREATS):
                trial = ascent(tethered(density, best.x, damping * metric), best.x, axes, _INNER).x
                promised = density(trial)[0] - best.logp
                if not promised > max(_LEAST_GAIN, effort.slope):
                    return best
                gained = (logp := height(trial)) - best.logp
                if gained > promised / 4:
                    damping /= 10 if gained > promised * 3 / 4 else 1
                else:  # a pull that about halves the step
                    damping = max(4 * damping, 2 * promised / (metric @ (trial - best.x) ** 2))
                if gained > 0:
                    best = Optimum(trial, logp)
                    break
            else:
                break
        return best

    def _linearised(self, x: np.ndarray, stage: Stage, differenced: np.ndarray) -> Density:
        """The density with each box replaced by its tangent at `x`, along the entries named."""
        entries = np.flatnonzero(differenced)
        steps = np.zeros((len(entries), len(x)))
        steps[range(len(entries)), entries] = lengths = _DIFFERENCE * self._scales[entries]
        outputs = self._solve(np.vstack([x, x + steps]))
        values, changes = [y[0] for y in outputs], [y[1:] - y[0] for y in outputs]
        failed = np.any([~np.isfinite(y).all(axis=tuple(range(1, y.ndim))) for y in changes], 0)
        if failed.any() and all(np.isfinite(value).all() for value in values):
            for value, change, y in zip(
                values, changes, self._solve(x - steps[failed]), strict=True
            ):
                change[failed] = value - y
        inputs = []
        for value, change in zip(values, changes, strict=True):
            slopes = np.zeros((len(x), value.size))
            slopes[entries] = change.reshape(len(entries), value.size) / lengths[:, None]
            inputs += [np.array(value, float), np.nan_to_num(slopes)]
        return with_data(self._call, np.array(stage, float), x, *inputs)

    def _solve(self, points: np.ndarray) -> list[np.ndarray]:
        self._n_points += len(points)
        return self._outputs({self._vector: points})


def _is_opaque(op: Op) -> bool:
    """Whether its class defines no gradient, as for a function under `pytensor.wrap_py`."""
    return all(getattr(type(op), x) is getattr(Op, x) for x in ("pullback", "L_op", "grad"))


def _outermost_boxes(logp: TensorVariable, coordinates: Coordinates) -> list[Variable]:
    """The results of Ops with no gradient, or of loops that hold a box, that `logp` reads."""
    variables = set(coordinates.model.basic_RVs)

    def is_box(var: Variable) -> bool:
        if var.owner is None or var in variables:
            return False
        op = var.owner.op.core_op if isinstance(var.owner.op, Blockwise) else var.owner.op
        if isinstance(op, HasInnerGraph):
            return has_black_box(op.fgraph.outputs)
        return isinstance(op, BlackBoxOp) or (
            getattr(var, "dtype", "").startswith("float") and _is_opaque(op)
        )

    def parents(var: Variable) -> list[Variable] | None:
        return None if var.owner is None or var in variables or is_box(var) else var.owner.inputs

    return [var for var in walk([logp], parents) if is_box(var)]
