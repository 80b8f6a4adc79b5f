"""Says whether a vector's entries belong to a mesh's elements or to its nodes."""

from dataclasses import dataclass
from typing import Any

from pymc_probnum.callers import warn


@dataclass(frozen=True, eq=False)
class ByElement:
    """One value for each element, on a mesh that has as many nodes, such as a periodic one."""

    values: Any


@dataclass(frozen=True, eq=False)
class ByNode:
    """One value for each node or vertex, on a mesh that has as many elements."""

    values: Any


def unwrapped(given: Any) -> Any:
    return given.values if isinstance(given, ByElement | ByNode) else given


def is_by_element(name: str, given: Any, length: int, elements: int, nodes: set[int]) -> bool:
    """For `length` values on a mesh with that many `elements`, and these counts of `nodes`."""
    if isinstance(given, ByElement | ByNode):
        is_so = isinstance(given, ByElement)
        if length not in (counts := {elements} if is_so else nodes):
            raise ValueError(
                f"`{name}` has {length} values, but {type(given).__name__} needs "
                f"{' or '.join(map(str, sorted(counts)))} on this mesh."
            )
        return is_so
    if length == elements and length in nodes:
        warn(
            f"`{name}` has {length} values, and the mesh has that many elements and that many "
            "nodes. They are read by element. Say which is meant, by pmp.ByElement(values) or "
            "pmp.ByNode(values)."
        )
    return length == elements
