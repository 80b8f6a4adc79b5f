"""Boundary conditions, from the arguments `dirichlet`, `neumann` and `robin`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import skfem

from .coefficient import Coefficient
from .geometry import facet_middles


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
        facets = boundary[np.asarray(where(middles), bool).reshape(len(boundary))]
    else:
        names = _sides(boundary, middles) | (mesh.boundaries or {})
        if where not in names:
            raise ValueError(
                f"The mesh has no boundary named {where!r}. Use one of {list(names)}, or a "
                "function such as lambda x: np.isclose(x[0], 0)."
            )
        facets = np.asarray(names[where])
    if not len(facets):
        raise ValueError(
            f"The part {where!r} of the boundary is empty. A function is tested at the midpoints "
            "of the boundary facets; compare coordinates with np.isclose."
        )
    return facets


def _sides(boundary: np.ndarray, middles: np.ndarray) -> dict[str, np.ndarray]:
    """The sides of the bounding box, under the names that scikit-fem gives them."""
    pairs = ("left", "right"), ("bottom", "top"), ("front", "back")
    return {
        name: boundary[np.abs(x - end) <= 1e-9 * np.ptp(x)]
        for x, pair in zip(middles, pairs, strict=False)
        for name, end in zip(pair, (x.min(), x.max()), strict=True)
    }
