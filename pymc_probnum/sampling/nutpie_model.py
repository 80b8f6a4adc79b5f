"""A model as nutpie takes it, from our own compiler where that can translate the whole graph."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from nutpie.compile_pymc import CompiledPyMCModel
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile import SharedVariable

from pymc_probnum.backends.graph_kernel import GraphKernel
from pymc_probnum.backends.runtime import Outcome
from pymc_probnum.compiler import flow, ir
from pymc_probnum.compiler.ir import Module, Routine, Unsupported
from pymc_probnum.inference.lbfgs import Density
from pymc_probnum.inputs import value_at
from pymc_probnum.model_graph.coordinates import Coordinates
from pymc_probnum.model_graph.native import native_function, require_kernels
from pymc_probnum.model_graph.rewrite import lowered, substituted

_DIVERGED, _FATAL = 1, -2  # nutpie's codes


class NumbaModel:
    """nutpie's own compilation, which takes any graph. `changing` may change between runs."""

    def __init__(self, model: pm.Model, changing: Sequence[SharedVariable]) -> None:
        self._compiled, self._changing = nutpie.compile_pymc_model(model), changing

    def density(self) -> Density:
        """The log-density of a point and its gradient, as they were when it was compiled."""
        # Its `logp_func` would be compiled again, for arrays of other flags.
        compiled = self._compiled
        function, pointer = compiled.compiled_logp_func.ctypes, np.ctypeslib.as_ctypes
        x, gradient, logp = np.empty(compiled.n_dim), np.empty(compiled.n_dim), np.empty(1)
        arguments = len(x), *map(pointer, (x, gradient, logp)), compiled.user_data.ctypes.data

        def density(point: np.ndarray) -> tuple[float, np.ndarray]:
            x[:] = point
            return -np.inf if function(*arguments) else logp[0], gradient.copy()

        return density

    def starting_from(self, starts: np.ndarray) -> CompiledPyMCModel:
        """For `nutpie.sample`. Each chain starts at one of the points `starts`."""
        data = {x.name: x.get_value() for x in self._changing}
        return replace(self._compiled.with_data(**data), initial_point_func=partial(_one, starts))


class KernelModel:
    """The same as two kernels: the density, and the variables that a draw records."""

    @pytensor.config.change_flags(cxx="")  # or folding a constant would compile C
    def __init__(self, model: pm.Model) -> None:
        require_kernels(model.basic_RVs + model.potentials + model.deterministics)
        self._model, coordinates = model, Coordinates(model, model.free_RVs)
        vector, pieces = coordinates.vector, coordinates.value_variables()
        logp = rewrite_pregrad(lowered(substituted([model.logp()], pieces))[0])
        gradient = pt.grad(logp, vector)
        is_finite = pt.isfinite(logp) & pt.isfinite(gradient).all()
        with model:  # which says whether bounds are checked
            self._density = native_function([vector], [logp, gradient, is_finite], _export_density)
        recorded = dict.fromkeys([*model.value_vars, *model.unobserved_value_vars])
        self._names = [var.name for var in recorded]
        self._record = native_function(
            [vector], lowered(substituted(recorded, pieces)), _export_record
        )
        self._size = coordinates.size

    def density(self) -> Density:
        def density(point: np.ndarray) -> tuple[float, np.ndarray]:
            logp, gradient, is_finite = self._density(point)
            return logp[()] if is_finite else -np.inf, gradient

        return density

    def starting_from(self, starts: np.ndarray) -> CompiledPyMCModel:
        model, shapes = self._model, dict(zip(self._names, self._record.output_shapes, strict=True))
        transformed = [rv for rv in model.free_RVs if model.rvs_to_transforms[rv] is not None]
        return CompiledPyMCModel(
            dims=dict(model.named_vars_to_dims),
            reparameterized_names=[model.rvs_to_values[rv].name for rv in transformed],
            compiled_logp_func=SimpleNamespace(address=self._density.entry),
            compiled_expand_func=SimpleNamespace(address=self._record.entry),
            initial_point_func=partial(_one, starts),
            shared_data={},
            shared_var_keys={},
            user_data=np.zeros(1),
            n_expanded=sum(map(math.prod, shapes.values())),
            shape_info=([*shapes], None, [*shapes.values()]),
            logp_func=None,
            expand_func=None,
            _n_dim=self._size,
            _shapes=shapes,
            _coords=_coords(model, shapes),
        )


def compile_model(model: pm.Model, changing: Sequence[SharedVariable]) -> KernelModel | NumbaModel:
    if not changing:  # a kernel holds its data as constants
        with suppress(Unsupported):
            return KernelModel(model)
    return NumbaModel(model, changing)


def _one(starts: np.ndarray, seed: Any) -> np.ndarray:
    return np.array(np.random.default_rng(seed).choice(starts), dtype=float)


def _coords(model: pm.Model, shapes: dict[str, tuple[int, ...]]) -> dict[str, pd.Index]:
    """The model's, and nutpie's names for the entries of a point."""
    coords = {
        dim: range(value_at(None, model.dim_lengths[dim])) if labels is None else labels
        for dim, labels in model.coords.items()
    }
    coords["unconstrained_parameter"] = [
        f"{var.name}_{'.'.join(map(str, at))}" if at else var.name
        for var in model.value_vars
        for at in np.ndindex(*shapes[var.name])
    ]
    return {dim: pd.Index(labels) for dim, labels in coords.items()}


# nutpie calls these two. It passes lengths first, and last a pointer to data, which neither reads.


def _export_density(kernel: GraphKernel, module: Module) -> None:
    with Routine(module, 4, export_as="entry") as entry:
        point, gradient, logp, _ = entry.arguments
        outcome = kernel.write_call(point, logp, gradient, is_finite := ir.allocate(1))
        is_done = ir.compare("eq", outcome, Outcome.DONE)
        flow.finish(ir.select(is_done, ir.select(ir.load(is_finite), 0, _DIVERGED), _DIVERGED))


def _export_record(kernel: GraphKernel, module: Module) -> None:
    with Routine(module, 4, export_as="entry") as entry:
        _, point, record, _ = entry.arguments
        starts = accumulate(map(math.prod, kernel.output_shapes[:-1]), initial=0)
        outcome = kernel.write_call(point, *(ir.offset(record, start) for start in starts))
        flow.finish(ir.select(ir.compare("eq", outcome, Outcome.DONE), 0, _FATAL))
