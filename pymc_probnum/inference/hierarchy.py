"""Moves that carry a hierarchy's members along with their centre."""

import numpy as np

from .entries import Entries
from .lbfgs import Effort
from .surface import Surface
from .tempering import Stage

_PRIOR = Stage(widening=1e8)
_SHIFT = 0.1  # of the prior's width
_FOLLOWS = 0.1  # a member that moves less, in its own widths for each of its parent's, stays
_MAX_PARENTS = 50


def group_moves(surface: Surface, entries: Entries) -> dict[int, np.ndarray]:
    """A direction for each centre of a hierarchy, and for each entry that is outside it.

    Tied to their centre, members cannot leave a basin one by one, nor can the centre without them.
    How they follow it is read from the prior's mode. They do not follow a spread, which gets no
    direction. The result is empty if nothing follows.
    """
    scales, parents = entries.scales, np.flatnonzero(entries.is_upper & ~entries.is_lower)
    if not entries.is_lower.any() or len(parents) > _MAX_PARENTS:
        return {}
    members = scales * entries.is_lower * ~entries.is_upper

    def settled(x: np.ndarray) -> np.ndarray:
        return surface.ascend(x, members, Effort(40, 1e-3), _PRIOR).x

    base, moves = settled(entries.initial), {}
    steps = {i: scales * (np.arange(len(scales)) == i) for i in np.flatnonzero(~entries.is_lower)}
    for i in parents:
        move = (settled(base + _SHIFT * steps[i]) - base) / _SHIFT
        if (abs(move) > _FOLLOWS * scales)[members > 0].any():
            moves[int(i)] = move
    outside = np.flatnonzero(~(entries.is_upper | entries.is_lower | entries.is_count))
    return moves and moves | {int(i): steps[i] for i in outside}
