"""The inner loops of a sparse grid.

A block is a multi-index of levels, and has a slot for each non-zero level, in the order of the
dimensions. Bit s of a point's place in its block says which new node of slot s it lies on.

    a row of `blocks`:  first point, first slot, list head, round in which it was refined (or 0)
    a row of `slots`:   dimension, level, the block one level lower, own block, list link

Once a block is refined, each of its slots joins a linked list on the block below. A head or a link
is a slot's number plus 1, and 0 ends the list. One more row of `blocks` closes the last block.
"""

import numpy as np
from numba import njit

kernel = njit(cache=True, error_model="numpy")


@kernel
def refine(
    blocks: np.ndarray, slots: np.ndarray, count: int, levels: np.ndarray, block: int, limit: int
) -> tuple[int, int, bool]:
    """Append to the `count` blocks each successor of `block` whose other predecessors are refined.

    Returns the new numbers of blocks and of points, and whether a successor lacks only a level
    beyond its rule's last. If the points exceed `limit`, nothing within the old `count` changes.
    """
    first, width = blocks[block, 1], blocks[block + 1, 1] - blocks[block, 1]
    # block - e_i + e_j, for the dimension i of slot s, if that is refined; otherwise 0.
    sibling = np.zeros((len(levels), width), np.int64)
    for s in range(width):
        link = blocks[slots[first + s, 2], 2]
        while link:
            sibling[slots[link - 1, 0], s], link = slots[link - 1, 3], slots[link - 1, 4]

    is_stuck = False
    for j in range(len(levels)):
        start = blocks[count, 1]
        level, place, others, joins = 1, start, 0, True
        for s in range(width):
            dim = slots[first + s, 0]
            if dim == j:
                level += slots[first + s, 1]
            elif sibling[j, s]:
                row = start + others + (dim > j)
                slots[row, 0], slots[row, 1], slots[row, 2] = (
                    dim,
                    slots[first + s, 1],
                    sibling[j, s],
                )
                place, others = place + (dim < j), others + 1
            else:
                joins = False
                break
        if joins and level > levels[j]:
            is_stuck = True
        elif joins:
            slots[place, 0], slots[place, 1], slots[place, 2] = j, level, block
            blocks[count + 1, 0] = blocks[count, 0] + (2 << others)
            blocks[count + 1, 1] = start + others + 1
            count += 1

    if blocks[count, 0] <= limit:
        for slot in range(first, first + width):
            below = slots[slot, 2]
            slots[slot, 3], slots[slot, 4], blocks[below, 2] = block, blocks[below, 2], slot + 1
    return count, blocks[count, 0], is_stuck


@kernel
def lay_out(
    blocks: np.ndarray,
    slots: np.ndarray,
    first: int,
    nodes: np.ndarray,
    rule_of: np.ndarray,
    on_axis: np.ndarray,
    layout: np.ndarray,
    points: np.ndarray,
) -> None:
    """Move `points` from the centre to their places, and fill `layout`, from block `first` on.

    A row of `layout` is (left, right, dimension, node). Off the axes, a point's basis function is
    the product of those of two earlier points. On an axis right is -1, and left is the predecessor.
    """
    for b in range(first, len(blocks) - 1):
        start, slot = blocks[b, 0], blocks[b, 1]
        width = blocks[b + 1, 1] - slot
        dim, level = slots[slot + width - 1, 0], slots[slot + width - 1, 1]
        without_last = b
        for _ in range(level):
            without_last = slots[blocks[without_last, 1] + width - 1, 2]
        if width == 1:
            on_axis[dim, level] = start
        half = 1 << (width - 1)
        for bits in range(2 * half):
            p, last = start + bits, bits >> (width - 1)
            if width == 1:
                layout[p, 0] = start if last else blocks[slots[slot, 2], 0]
                layout[p, 1] = -1
            else:
                layout[p, 0] = blocks[without_last, 0] + (bits & (half - 1))
                layout[p, 1] = on_axis[dim, level] + last
            layout[p, 2], layout[p, 3] = dim, 2 * level - 1 + last
            for s in range(width):
                j, node = slots[slot + s, 0], 2 * slots[slot + s, 1] - 1 + (bits >> s & 1)
                points[p - blocks[first, 0], j] = nodes[rule_of[j], node]


@kernel
def hierarchise(
    blocks: np.ndarray,
    slots: np.ndarray,
    to_surplus: np.ndarray,
    rule_of: np.ndarray,
    values: np.ndarray,
) -> None:
    """Turn values into coefficients of the basis, in place, one slot at a time."""
    # Unsigned places spare the innermost loops a test for negative indices.
    flat, columns = values.reshape(-1), values.shape[1]
    s, more = 0, True
    while more:
        # A block is made of pairs of stretches, on the first and the second new node of slot s.
        more, stretch = False, np.uint64(columns << s)
        # Backwards, so that the blocks below still hold what the last pass left.
        for b in range(len(blocks) - 2, 0, -1):
            slot = blocks[b, 1] + s
            if slot >= blocks[b + 1, 1]:
                continue
            more, below = True, b
            matrix, top = to_surplus[rule_of[slots[slot, 0]]], 2 * slots[slot, 1] - 1
            pairs = (blocks[b + 1, 0] - blocks[b, 0]) >> (s + 1)
            for i in range(top, 0, -2):
                w00, w01 = matrix[top, i], matrix[top, i + 1]
                w10, w11 = matrix[top + 1, i], matrix[top + 1, i + 1]
                keep = 0.0 if i == top else 1.0
                p, q = np.uint64(blocks[b, 0] * columns), np.uint64(blocks[below, 0] * columns)
                for _ in range(pairs):
                    for k in range(stretch):
                        u, v = flat[q + k], flat[q + k + stretch]
                        flat[p + k] = keep * flat[p + k] + w00 * u + w01 * v
                        flat[p + k + stretch] = keep * flat[p + k + stretch] + w10 * u + w11 * v
                    p, q = p + stretch + stretch, q + stretch + stretch
                below = slots[blocks[below, 1] + s, 2]
            # The last block below lies on the centre of this dimension, so it has single stretches.
            w0, w1 = matrix[top, 0], matrix[top + 1, 0]
            p, q = np.uint64(blocks[b, 0] * columns), np.uint64(blocks[below, 0] * columns)
            for _ in range(pairs):
                for k in range(stretch):
                    flat[p + k] += w0 * flat[q + k]
                    flat[p + k + stretch] += w1 * flat[q + k]
                p, q = p + stretch + stretch, q + stretch
        s += 1


@kernel
def products(layout: np.ndarray, table: np.ndarray, row_of: np.ndarray) -> np.ndarray:
    """For each point, the product over its dimensions j of table[row_of[j], node]."""
    result = np.ones(len(layout))
    for p in range(1, len(layout)):
        if layout[p, 1] < 0:
            result[p] = table[row_of[layout[p, 2]], layout[p, 3]]
        else:
            result[p] = result[layout[p, 0]] * result[layout[p, 1]]
    return result


@kernel
def basis(
    layout: np.ndarray, roots: np.ndarray, scale: np.ndarray, rule_of: np.ndarray, t: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The basis functions that are not zero at every column of `t`: their numbers and values.

    Points of another sparse grid leave most coordinates at the centre, and so most functions zero.
    """
    n, count = t.shape[1], 1
    rows = np.empty((len(layout), n))
    numbers, row_of = np.zeros(len(layout), np.int64), np.zeros(len(layout), np.int64)
    for i in range(n):
        rows[0, i] = 1.0
    for p in range(1, len(layout)):
        row_of[p] = -1
        left = row_of[layout[p, 0]]
        if left < 0:
            continue
        if layout[p, 1] >= 0:
            right = row_of[layout[p, 1]]
            if right < 0:
                continue
            for i in range(n):
                rows[count, i] = rows[left, i] * rows[right, i]
        else:
            dim, rule, node = layout[p, 2], rule_of[layout[p, 2]], layout[p, 3]
            first, second, zero = roots[rule, node, 0], roots[rule, node, 1], True
            for i in range(n):
                factor = (t[dim, i] - first) * (1.0 if np.isnan(second) else t[dim, i] - second)
                rows[count, i] = rows[left, i] * scale[rule, node] * factor
                zero &= factor == 0
            if zero:
                continue
        row_of[p], numbers[count] = count, p
        count += 1
    return numbers[:count], rows[:count]


@kernel
def block_sums(
    blocks: np.ndarray, surpluses: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each block, the weighted sum of the surpluses' sizes and the sum of their squares."""
    sizes = np.zeros((len(blocks) - 1, surpluses.shape[1]))
    squares = np.zeros((len(blocks) - 1, surpluses.shape[1]))
    for b in range(1, len(sizes)):
        for p in range(blocks[b, 0], blocks[b + 1, 0]):
            for c in range(surpluses.shape[1]):
                sizes[b, c] += weights[p] * abs(surpluses[p, c])
                squares[b, c] += surpluses[p, c] * surpluses[p, c]
    return sizes, squares


@kernel
def frontier_scores(
    blocks: np.ndarray,
    slots: np.ndarray,
    frontier: np.ndarray,
    scores: np.ndarray,
    rounding: np.ndarray,
    dims: int,
) -> np.ndarray:
    """The frontier's scores, raised to cover the blocks they hold back; 0 if only rounding error.

    Where the function is small at the centre of a dimension, blocks grow on gaining it. A block
    that lacks that dimension then stands for more than itself:

        score(b) * prod over j not in b of max(1, geometric mean of score(a + e_j) / score(a))
    """
    result = np.zeros((len(frontier), scores.shape[1]))
    growth, count = np.zeros((dims, scores.shape[1])), np.zeros((dims, scores.shape[1]))
    for b in range(1, len(scores)):
        for s in range(blocks[b, 1], blocks[b + 1, 1]):
            dim, below = slots[s, 0], slots[s, 2]
            if slots[s, 1] == 1 and below > 0:
                for c in range(scores.shape[1]):
                    if min(scores[b, c], scores[below, c]) > 100 * rounding[c]:
                        growth[dim, c] += np.log(scores[b, c] / scores[below, c])
                        count[dim, c] += 1
    for c in range(scores.shape[1]):
        total = 0.0
        for dim in range(dims):
            growth[dim, c] = max(growth[dim, c] / max(count[dim, c], 1.0), 0.0)
            total += growth[dim, c]
        for i in range(len(frontier)):
            b, lacking = frontier[i], total
            for s in range(blocks[b, 1], blocks[b + 1, 1]):
                lacking -= growth[slots[s, 0], c]
            if not scores[b, c] <= rounding[c]:
                result[i, c] = scores[b, c] * np.exp(min(lacking, 20.0))
    return result
