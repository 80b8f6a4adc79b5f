"""An `Equation`, from the arguments that `Diffusion` documents."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_probnum.inputs import as_tensor, current_shape, current_value, is_fixed, is_symbolic

from .boundary import KINDS, by_part, conditions
from .coefficient import Coefficient
from .curved import onto_mesh
from .domain_terms import over_domain
from .equation import Equation, Sites
from .sensors import Sensors, as_points
from .space import Space

FORCING = "source", "point_sources", *KINDS  # what an experiment may change


def read_equation(
    space: Space,
    sensors: Sensors,
    *,
    coefficient: Any = 1.0,
    reaction: Any = 0.0,
    experiments: Any = None,
    **forcing: Any,
) -> Equation:
    """`forcing` holds those of the arguments `FORCING` that were given."""
    basis = space.basis
    a = over_domain("coefficient", coefficient, basis, positive=True)
    c = over_domain("reaction", reaction, basis)

    def forced(source: Any = 0.0, point_sources: Any = None, **boundary: Any) -> Equation:
        f = over_domain("source", source, basis)
        wells = None if point_sources is None else _as_point_sources(point_sources, space)
        parts = conditions(basis.mesh, space.axis, **boundary)
        return Equation(space, a, f, c, parts, wells, sensors)

    if experiments is None:
        return forced(**forcing)
    each = [forced(**overridden(forcing, own)) for own in as_experiments(experiments)]
    for number, other in enumerate(each):
        if _matrix_terms(other) != _matrix_terms(each[0]):
            raise ValueError(
                f"Experiments 0 and {number} differ in which parts of the boundary are Dirichlet "
                "or Robin, or in Robin's alpha, so they cannot share a matrix. Keep those alike "
                "and change only the values, or build a model for each experiment."
            )
    return replace(each[0], experiments=tuple(each))


def as_experiments(value: Any, allowed: Sequence[str] = FORCING) -> list[Mapping[str, Any]]:
    is_list = isinstance(value, list | tuple) and all(isinstance(x, Mapping) for x in value)
    if not (is_list and value):
        raise TypeError(
            "`experiments` must be a list with a dict of arguments for each experiment, such as "
            "[{'point_sources': (well, rate)} for well in wells]."
        )
    for number, own in enumerate(value):
        if others := [key for key in own if key not in allowed]:
            raise ValueError(
                f"Experiment {number} sets {others[0]!r}, but may set only {', '.join(allowed)}. "
                "All experiments share the rest; to change that, build a model for each."
            )
    return list(value)


def overridden(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Boundary values are replaced part by part, and any other argument as a whole."""
    boundary = {kind: by_part(shared.get(kind)) | by_part(own.get(kind)) for kind in KINDS}
    return {**shared, **own, **boundary}


def _matrix_terms(equation: Equation) -> tuple[bytes, dict[Any, set[int]]]:
    """What the boundary conditions do to the matrix, in a form that can be compared."""
    facets_with: dict[Any, set[int]] = {}
    for part in equation.conditions:
        if not part.transfer.is_zero:
            facets_with.setdefault(part.transfer.identity, set()).update(part.facets.tolist())
    return equation.free.tobytes(), facets_with


def _as_point_sources(pair: Any, space: Space) -> tuple[Sites, Coefficient]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise TypeError("`point_sources` must be a pair: (points, strengths).")
    sites = _as_sites(pair[0], space)
    count = sites.shape[1] if isinstance(sites, np.ndarray) else sites.type.shape[1]
    return sites, Coefficient("point_sources", pair[1], count, "point")


def _as_sites(value: Any, space: Space) -> Sites:
    mesh = space.basis.mesh
    if is_symbolic(value):
        sites = as_tensor(value, "point_sources")
        if not is_fixed(sites):
            shape = current_shape(sites) or (mesh.dim(), 1)[: sites.ndim]
            arranged = as_points(np.zeros(shape), "point_sources", mesh.dim()).shape
            return pt.specify_shape(sites, shape).reshape(arranged)
        value = current_value(sites)
    return onto_mesh(mesh, as_points(value, "point_sources", mesh.dim()))
