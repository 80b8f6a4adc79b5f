"""Boundary conditions, from the arguments `dirichlet`, `neumann` and `robin`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import skfem

from .coefficient import Coefficient
from .geometry import corners, facet_middles
from .mesh_checks import require_no_seam

SIDE_TOLERANCE = 1e-9  # as a share of the bounding box


@dataclass(frozen=True, eq=False)
class Condition:
    """`u = value` if `prescribed`, and otherwise `a du/dn + transfer * u = value`, on `facets`."""

    facets: np.ndarray
    value: Coefficient
    prescribed: bool
    transfer: Coefficient


def conditions(mesh: skfem.Mesh, **arguments: Any) -> list[Condition]:
    """One condition for each part of the boundary. The part that nobody names comes first."""
    given = {kind: value for kind, value in arguments.items() if value is not None}
    defaults = {kind: value for kind, value in given.items() if not isinstance(value, Mapping)}
    if len(defaults) > 1:
        raise ValueError(
            f"{' and '.join(f'`{kind}`' for kind in defaults)} each claim the whole boundary. "
            "Name the parts for all but one of them, as in dirichlet={'left': 0.0}."
        )
    rest, named = mesh.boundary_facets(), []
    for kind, parts in given.items():
        for where, value in () if kind in defaults else parts.items():
            facets = _facets(mesh, where)
            if not np.isin(facets, rest).all():
                raise ValueError(
                    f"The part {where!r} in `{kind}` overlaps another, or is not on the boundary. "
                    "Give each boundary facet one condition."
                )
            rest = np.setdiff1d(rest, facets)
            named.append(_condition(kind, facets, value))
    require_no_seam(mesh, rest)
    kind, value = defaults.popitem() if defaults else ("dirichlet", 0.0)
    return [_condition(kind, rest, value), *named] if len(rest) else named


def _condition(kind: str, facets: np.ndarray, value: Any) -> Condition:
    transfer = 0.0
    if kind == "robin":
        if not (isinstance(value, tuple | list) and len(value) == 2):
            raise TypeError(
                f"`robin` has the value {value!r}, but a pair (alpha, g) is needed, for the "
                "condition a du/dn + alpha u = g."
            )
        transfer, value = value
    return Condition(
        facets, Coefficient(kind, value), kind == "dirichlet", Coefficient(kind, transfer)
    )


def _facets(mesh: skfem.Mesh, where: Any) -> np.ndarray:
    if isinstance(where, tuple):
        return np.unique(np.concatenate([_facets(mesh, part) for part in where]))
    boundary = mesh.boundary_facets()
    middles = facet_middles(mesh, boundary)
    if callable(where):
        facets = boundary[np.broadcast_to(np.ravel(where(middles)).astype(bool), len(boundary))]
    else:
        names = _box_sides(mesh, boundary, middles) | (mesh.boundaries or {})
        if where not in names:
            raise ValueError(
                f"The mesh has no boundary named {where!r}. Use one of {list(names)}, or a "
                "function such as lambda x: np.isclose(x[0], 0)."
            )
        facets = np.asarray(names[where])
    if not len(facets):
        raise ValueError(
            f"The part {where!r} of the boundary is empty. A side such as 'left' must lie flat on "
            "the bounding box. A function is tested at the midpoints of the boundary facets; "
            "compare coordinates with np.isclose."
        )
    return facets


def _box_sides(
    mesh: skfem.Mesh, boundary: np.ndarray, middles: np.ndarray
) -> dict[str, np.ndarray]:
    """The facets on each side of the bounding box, under the names that scikit-fem gives them."""
    names = ("left", "right"), ("bottom", "top"), ("front", "back")
    found = {}
    for axis, x in enumerate(corners(mesh)):
        for name, end in zip(names[axis], (x.min(), x.max()), strict=True):
            found[name] = boundary[np.abs(middles[axis] - end) <= SIDE_TOLERANCE * np.ptp(x)]
    return found
