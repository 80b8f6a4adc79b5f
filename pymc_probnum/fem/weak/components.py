"""Takes the arguments of a vector problem apart, into those of each component."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

import skfem

from pymc_probnum.inputs import as_tensor, current_shape

from ..arguments import as_experiments, overridden
from ..boundary import by_part
from ..placement import ByElement, ByNode, unwrapped


def scalar_basis(basis: Any) -> tuple[Any, int | None]:
    """The basis of each component, and their number if `basis` has an axis of them."""
    if not isinstance(getattr(basis, "elem", None), skfem.ElementVector):
        return basis, None
    return basis.with_element(basis.elem.elem), basis.elem.dim


def component(value: Any, name: str, c: int, m: int) -> Any:
    """Of a list, of an array's first axis, or of what a function returns. A number serves all."""
    if callable(value):
        return _picking(value, name, c, m)
    if isinstance(value, ByElement | ByNode):
        return type(value)(component(value.values, name, c, m))
    if value is None or isinstance(value, Mapping):
        return value and {key: component(x, name, c, m) for key, x in value.items()}
    if not isinstance(value, list | tuple):
        value = as_tensor(value, name)
        if not value.ndim:
            return value
    length = len(value) if isinstance(value, list | tuple) else (current_shape(value) or (m,))[0]
    if length != m:
        raise ValueError(
            f"`{name}` has {length} entries, but the basis has {m} components. Give a list of {m}."
        )
    return as_tensor(value.data[c], name) if hasattr(value, "data") else value[c]


def _picking(function: Callable, name: str, c: int, m: int) -> Callable:
    @wraps(function)
    def picked(*arguments: Any) -> Any:
        return component(function(*arguments), name, c, m)

    return picked


def field_component(value: Any, name: str, c: int, m: int, size: int) -> Any:
    """As `component`, but also of values at the nodes: `(size, m)`, or flat as scikit-fem's are."""
    given = unwrapped(value) if isinstance(value, ByNode) else value
    if not (callable(given) or isinstance(given, list | tuple | Mapping | ByElement)):
        tensor = as_tensor(given, name)
        if current_shape(tensor) in ((size, m), (size * m,)):
            return ByNode(tensor.reshape((size, m))[:, c])
    return component(value, name, c, m)


def by_component(edge: dict[str, Any], experiments: Any, m: int | None) -> list[dict[str, Any]]:
    """The arguments of `read_equation` for each, from the boundary ones and `point_sources`."""
    taken: dict[tuple[int, int], Any] = {}

    def pick(value: Any, name: str, c: int) -> Any:
        """Experiments that share a value must get one object, by which they are seen to."""
        assert m is not None
        return taken.setdefault((id(value), c), component(value, name, c, m))

    def own(arguments: dict[str, Any], c: int) -> dict[str, Any]:
        return _component_arguments(arguments, partial(pick, c=c)) if m else arguments

    if experiments is None:
        return [own(edge, c) for c in range(m or 1)]
    each = [overridden(edge, x) for x in as_experiments(experiments, [*edge])]
    return [{"experiments": [own(x, c) for x in each]} for c in range(m or 1)]


def _component_arguments(arguments: Mapping[str, Any], pick: Callable) -> dict[str, Any]:
    """`pick(value, name)` takes the component. A Dirichlet value of None leaves it free."""

    def own(name: str, value: Any) -> Any:
        if name in ("dirichlet", "neumann") or not isinstance(value, list | tuple):
            return pick(value, name)
        first, *rest = value  # the sites, or the Robin coefficient
        first = first if name == "point_sources" else pick(first, name)
        return first, *(pick(x, name) for x in rest)

    found, free = {}, []
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            parts = {where: own(name, x) for where, x in value.items()}
            found[name] = {where: x for where, x in parts.items() if x is not None}
            free += [where for where in parts if parts[where] is None]
        else:
            found[name] = own(name, value)
    if arguments.get("dirichlet") is not None and found["dirichlet"] is None:
        found |= {"neumann": 0.0} if found.get("neumann") is None else {"robin": (0.0, 0.0)}
    named = [where for x in found.values() if isinstance(x, Mapping) for where in x]
    neumann = found.get("neumann")
    if free and (neumann is None or isinstance(neumann, Mapping)):
        found["neumann"] = {where: 0.0 for where in free if where not in named} | by_part(neumann)
    return found
