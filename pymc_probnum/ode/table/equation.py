"""The user's equation with a table's covariates and infusions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, ancestors, vectorize_graph
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import placeholder, shaped
from pymc_probnum.ode.program import EquationGraph
from pymc_probnum.ode.tracing import as_argument, in_float64, trace_equation

from .arguments import Varying, shape_today, varying
from .records import Records


@dataclass(frozen=True, eq=False)
class TableEquation:
    """An equation whose parameters may differ between subjects or rows."""

    graph: EquationGraph
    parameters: list[Varying]

    def _extended(self, inputs: list, arguments: list, inflow: Any = None) -> EquationGraph:
        derivative, *others = self.graph.graph.bind(arguments)
        if inflow is not None:
            derivative = shaped(derivative + inflow, inflow.type.shape)
        return replace(self.graph, graph=FrozenFunctionGraph.from_io(inputs, [derivative, *others]))

    @in_float64
    def infused(self, compartments: np.ndarray) -> EquationGraph:
        """The graph with a last parameter more: the rates at which these are being filled."""
        inputs = [x.type() for x in self.graph.graph.inputs]
        rates = placeholder(len(compartments))
        inflow = pt.zeros(inputs[1].type.shape)[compartments].set(rates)
        return self._extended([*inputs, rates], inputs, shaped(inflow, inputs[1].type.shape))

    @in_float64
    def with_clock_stopped(self, records: Records) -> "TableEquation":
        """During an endless infusion, `t` stays at the time of the row that ends it."""
        graph = self.graph.graph
        if not records.is_endless.any() or graph.inputs[0] not in ancestors(graph.outputs):
            return self
        (t, *others), clock = [x.type() for x in graph.inputs], placeholder(2)
        stopped = self._extended([t, *others, clock], [clock[0] + clock[1] * t, *others])
        clocks = np.stack([records.time * records.is_endless, 1.0 - records.is_endless], axis=1)
        return TableEquation(stopped, [*self.parameters, Varying(pt.constant(clocks), "row")])


def as_covariates(given: Sequence[Any], records: Records, is_backward: bool) -> list[Varying]:
    """Each is a column's name, or a value for each row."""
    found = []
    for i, entry in enumerate(given):
        if not isinstance(entry, str):
            found.append(varying(entry, f"covariates[{i}]", records, takes_rows=True))
            if isinstance(values := as_argument(entry), Constant) and np.isnan(values.data).any():
                raise ValueError(
                    f"`covariates[{i}]` has gaps. Fill them, or give it as a column's name."
                )
            continue
        values = records.carried(entry, is_backward)
        initial = values[records.first_of_subject]
        is_constant = (values == initial[records.subject]).all()
        found.append(
            Varying(pt.constant(initial, dtype="float64"), "subject")
            if is_constant
            else Varying(pt.constant(values, dtype="float64"), "row")
        )
    return found


def changes_between(covariates: Sequence[Varying], rows: np.ndarray) -> np.ndarray:
    """For each row, whether a covariate may differ in the corresponding one of `rows`."""
    changes = np.zeros(len(rows), bool)
    for values in (x.values for x in covariates if x.axis == "row"):
        known = values.data if isinstance(values, Constant) else np.arange(len(rows))
        changes |= (known != known[rows]).reshape(len(rows), -1).any(axis=1)
    return changes


def trace_table(
    rhs: Callable,
    events: Any,
    shape: tuple[int, ...],
    arguments: Sequence[Varying | Any],
    records: Records,
) -> TableEquation:
    """What depends on neither time nor state is computed once for each subject, or each row."""
    stand_ins: dict[TensorVariable, Varying] = {}

    def seen(argument: Any) -> Any:
        if not isinstance(argument, Varying):
            return as_argument(argument)
        if argument.axis is None:
            return argument.values
        one = pt.tensor(dtype=argument.values.dtype, shape=shape_today(argument.values)[1:])
        stand_ins[one] = argument
        return one

    def for_all(parameter: TensorVariable) -> Varying:
        read = {x: stand_ins[x] for x in ancestors([parameter]) if x in stand_ins}
        if not read:
            return Varying(parameter, None)
        if all(x.axis == "subject" for x in read.values()):
            values = {one: x.values for one, x in read.items()}
            return Varying(vectorize_graph(parameter, values), "subject")
        values = {one: x.at(records, np.arange(len(records))) for one, x in read.items()}
        return Varying(vectorize_graph(parameter, values), "row")

    graph, parameters = trace_equation(rhs, events, shape, [*map(seen, arguments)])
    return TableEquation(graph, [*map(for_all, parameters)])
