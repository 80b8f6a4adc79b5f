"""An `Equation`, from the arguments that `Diffusion` documents."""

from typing import Any

from .boundary import conditions
from .coefficient import Coefficient
from .equation import Equation
from .sensors import Sensors, as_points
from .space import Space


def read_equation(
    space: Space,
    sensors: Sensors,
    *,
    coefficient: Any = 1.0,
    source: Any = 0.0,
    reaction: Any = 0.0,
    dirichlet: Any = None,
    neumann: Any = None,
    robin: Any = None,
    point_sources: Any = None,
) -> Equation:
    basis = space.basis
    return Equation(
        space,
        Coefficient("coefficient", coefficient, basis.nelems, positive=True),
        Coefficient("source", source, basis.nelems),
        Coefficient("reaction", reaction, basis.nelems),
        conditions(basis.mesh, dirichlet=dirichlet, neumann=neumann, robin=robin),
        None if point_sources is None else _as_point_sources(point_sources, basis.mesh.dim()),
        sensors,
    )


def _as_point_sources(pair: Any, dim: int) -> tuple[Any, Coefficient]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise TypeError("`point_sources` must be a pair: (points, strengths).")
    sites = as_points(pair[0], "point_sources", dim)
    return sites, Coefficient("point_sources", pair[1], sites.shape[1], "point")
