"""Numba kernels that integrate a weak form over the mesh, a chunk of elements at a time.

Going between nodes and quadrature points is a dense product with the reference element's tables.
Fields are numbered node by node.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from pymc_probnum.backends.interrupts import new_watch, raise_if_interrupted
from pymc_probnum.backends.numba_op import NUMBA_OPTIONS, call_kernel, compiled_apart

from .integrand import CHUNK, TASK, Task

_TERMS, _JACOBIAN, _PULLBACK = map(int, Task)


class Form(NamedTuple):
    """A weak form on a mesh. Arrays over the elements have a first axis of chunks.

    Attributes:
        kernel: The integrand's address.
        nodes: Each element's, `(chunk, function, element)`.
        slots: Where each pair of those lies among the matrix's entries.
        table: `(point, slot of the state, function)`: the basis functions and their derivatives.
        products: Those of two of them, `(pair of functions, point and pair of slots)`.
        fixed, varying: The integrand's values, `(chunk, point, value, element)`.
        shared: Its other values.
        edge: The slot, the row and the column of each entry that Robin conditions add.
        transfer: Those entries, with a column for each component.
    """

    kernel: int
    nodes: Any
    slots: Any
    table: Any
    products: Any
    fixed: Any
    varying: Any
    shared: Any
    edge: Any
    transfer: Any


@register_jitable(**NUMBA_OPTIONS)
def _gather(nodes: np.ndarray, field: np.ndarray, local: np.ndarray) -> None:
    m = local.shape[1] // CHUNK
    for i in range(len(nodes)):
        for c in range(m):
            for e in range(CHUNK):
                local[i, c * CHUNK + e] = field[nodes[i, e] * m + c]


@register_jitable(**NUMBA_OPTIONS)
def _scatter(nodes: np.ndarray, local: np.ndarray, field: np.ndarray) -> None:
    m = local.shape[1] // CHUNK
    for e in range(CHUNK):
        for i in range(len(nodes)):
            for c in range(m):
                field[nodes[i, e] * m + c] += local[i, c * CHUNK + e]


@compiled_apart
def _sweep(
    form: Form,
    task: int,
    settings: np.ndarray,
    fields: tuple[np.ndarray, ...],
    results: tuple[np.ndarray, ...],
) -> None:
    """Adds to the flat `results`. The `fields` are the solution, the previous one, an adjoint."""
    (n_points, n_slots, n_functions), m = form.table.shape, form.transfer.shape[1]
    table, values = form.table.reshape(-1, n_functions), form.table[:, 0].copy()
    width, n_pairs = m * CHUNK, len(form.products) * (task == _JACOBIAN)
    local, blocks = np.empty((n_functions, width)), np.empty((n_pairs, m * width))
    state, previous = np.empty((n_points * n_slots, width)), np.zeros((n_points, width))
    terms, state_bar, previous_bar = np.empty_like(state), np.empty_like(state), previous.copy()
    jacobian = np.empty((form.products.shape[1] * (task == _JACOBIAN), m * width))
    settings[TASK], has_past = task, len(fields[1]) > 0
    buffers = np.empty(12, np.uintp)
    for i, array in enumerate((state, previous, terms, jacobian, state_bar, previous_bar)):
        buffers[(1, 2, 6, 7, 8, 9)[i]] = array.ctypes.data
    buffers[0], buffers[5] = settings.ctypes.data, form.shared.ctypes.data
    buffers[11] = results[3].ctypes.data
    n_fixed, n_varying = form.fixed.shape[2], form.varying.shape[2]
    lengths = np.array(
        [
            len(settings),
            *(n_points, n_slots, m, CHUNK),
            *(n_points, m, CHUNK),
            *(n_points, n_fixed, CHUNK),
            *(n_points, n_varying, CHUNK),
            len(form.shared),
        ]
    )
    watch = new_watch()
    for chunk in range(len(form.nodes)):
        raise_if_interrupted(watch, 100 * state.size + blocks.size * len(jacobian))
        nodes = form.nodes[chunk]
        _gather(nodes, fields[0], local)
        np.dot(table, local, state)
        if has_past:
            _gather(nodes, fields[1], local)
            np.dot(values, local, previous)
        if task == _PULLBACK:
            _gather(nodes, fields[2], local)
            np.dot(table, local, terms)
            buffers[10] = results[2][chunk * n_points * n_varying * CHUNK :].ctypes.data
        buffers[3], buffers[4] = form.fixed[chunk].ctypes.data, form.varying[chunk].ctypes.data
        call_kernel(form.kernel, buffers, lengths)
        np.dot(table.T, state_bar if task == _PULLBACK else terms, local)
        _scatter(nodes, local, results[0])
        if task == _JACOBIAN:
            np.dot(form.products, jacobian, blocks)
            _scatter(form.slots[chunk], blocks, results[1])
        elif task == _PULLBACK and has_past:
            np.dot(values.T, previous_bar, local)
            _scatter(nodes, local, results[1])


@compiled_apart
def residual(
    form: Form,
    settings: np.ndarray,
    u: np.ndarray,
    past: np.ndarray,
    load: np.ndarray,
    entries: np.ndarray,
) -> np.ndarray:
    """Also writes the Jacobian's `entries`, unless there are none."""
    out, flat = np.empty(len(u)), entries.ravel()
    for i in range(len(u)):
        out[i] = -load[i]
    for k in range(len(flat)):
        flat[k] = 0.0
    task = _JACOBIAN if len(flat) else _TERMS
    _sweep(form, task, settings, (u, past, u), (out, flat, flat, flat))
    m = form.transfer.shape[1]
    for k in range(len(form.edge)):
        slot, i, j = form.edge[k, 0], form.edge[k, 1], form.edge[k, 2]
        for c in range(m):
            out[i * m + c] += form.transfer[k, c] * u[j * m + c]
            if len(flat):
                entries[slot, c, c] += form.transfer[k, c]
    return out


@register_jitable(**NUMBA_OPTIONS)
def pull_back(
    form: Form,
    settings: np.ndarray,
    fields: tuple[np.ndarray, ...],
    results: tuple[np.ndarray, ...],
    transfer_bar: np.ndarray,
) -> None:
    """Adds the derivatives of `adjoint . residual`, by the first two fields and then the values."""
    _sweep(form, _PULLBACK, settings, fields, results)
    u, _, adjoint = fields
    m = form.transfer.shape[1]
    for k in range(len(form.edge)):
        i, j = form.edge[k, 1], form.edge[k, 2]
        for c in range(m):
            results[0][j * m + c] += form.transfer[k, c] * adjoint[i * m + c]
            transfer_bar[k * m + c] += adjoint[i * m + c] * u[j * m + c]
