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
KINDS = "dirichlet", "neumann", "robin"


@dataclass(frozen=True, eq=False)
class Condition:
    """`u = value` if `prescribed`, and otherwise `a du/dn + transfer * u = value`, on `facets`."""

    facets: np.ndarray
    value: Coefficient
    prescribed: bool
    transfer: Coefficient


def by_part(value: Any) -> dict[Any, Any]:
    """A boundary argument as a dict. The key `...` stands for all that no other key names."""
    return {} if value is None else dict(value) if isinstance(value, Mapping) else {...: value}


def conditions(mesh: skfem.Mesh, axis: np.ndarray, **arguments: Any) -> list[Condition]:
    """One condition for each part of the boundary. The part that nobody names comes first.

    The facets of `axis` take none: no flux crosses an axis of symmetry.
    """
    given = {kind: by_part(value) for kind, value in arguments.items()}
    defaults = {kind: parts.pop(...) for kind, parts in given.items() if ... in parts}
    if len(defaults) > 1:
        raise ValueError(
            f"{' and '.join(f'`{kind}`' for kind in defaults)} each claim the whole boundary. "
            "Name the parts for all but one of them, as in dirichlet={'left': 0.0}."
        )
    rest, named = mesh.boundary_facets(), []
    for kind, parts in given.items():
        for where, value in parts.items():
            facets = _facets(mesh, where)
            if not np.isin(facets, rest).all():
                raise ValueError(
                    f"The part {where!r} in `{kind}` overlaps another, or is not on the boundary. "
                    "Give each boundary facet one condition."
                )
            rest = np.setdiff1d(rest, facets)
            part = _condition(kind, np.setdiff1d(facets, axis), value)
            if len(part.facets):
                named.append(part)
            elif part.prescribed or not (part.value.is_zero and part.transfer.is_zero):
                raise ValueError(
                    f"The part {where!r} in `{kind}` lies on the axis, which has no area and takes "
                    "no condition. Leave it out. For a well, use `point_sources` on the axis, or "
                    "start the mesh at the well's radius."
                )
    rest = np.setdiff1d(rest, axis)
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
