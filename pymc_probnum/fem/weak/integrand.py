"""The weak form at one quadrature point, and the kernel that evaluates it on some elements.

It works in the reference element. A *state* holds, for each component, the solution and then its
derivatives along that element's axes. The *terms* multiply those of a test function.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import ancestors, graph_replace
from pytensor.tensor import TensorVariable

from pymc_probnum.backends.kernel_op import Layout, export
from pymc_probnum.compiler import arrays, flow, ir, jit
from pymc_probnum.compiler.functions import Function, placeholder, pull_back, shaped
from pymc_probnum.compiler.memory import Block
from pymc_probnum.ode.rhs.powers import regularised
from pymc_probnum.ode.step.equation import stabilised
from pymc_probnum.ode.tracing import in_float64

from .linearity import is_affine
from .terms import Kind, Pointwise

CHUNK = 32  # elements at a time
_LANES = 8

# A kernel's settings. The speed is 1 over the time since the previous state.
TASK, TIME, SPEED, DEGREE, IS_SIMPLEX = range(5)


class Task(IntEnum):
    TERMS = 0
    JACOBIAN = 1
    PULLBACK = 2


@dataclass(frozen=True)
class Integrand:
    """A function of the settings, the state, the previous solution, and values of each `Kind`.

    The fixed values begin with the quadrature weight, and the inverse of the mapping's Jacobian.
    """

    pointwise: Pointwise

    @cached_property
    def _physical(self) -> tuple[list[TensorVariable], list[TensorVariable]]:
        """The inputs, and the flux and the source."""
        inputs = [placeholder(*x.type.shape) for x in self.pointwise.graph.inputs]
        return inputs, stabilised(self.pointwise.graph, inputs)

    @cached_property
    def is_linear(self) -> bool:
        (_, *unknowns), outputs = self._physical[0][:4], self._physical[1]
        return is_affine(outputs, unknowns)

    @cached_property
    def has_constant_matrix(self) -> bool:
        (t, *unknowns), outputs = self._physical[0][:4], self._physical[1]
        return is_affine(outputs, unknowns, [t])

    @cached_property
    def reads(self) -> list[tuple[bool, bool]]:
        """Whether the flux, and the source, read the solution and its gradient."""
        (_, u, grad, *_), outputs = self._physical
        return [(u in read, grad in read) for read in (set(ancestors([x])) for x in outputs)]

    def _values(self, kind: Kind) -> list[TensorVariable]:
        pairs = zip(self._physical[0][4:], self.pointwise.kinds, strict=True)
        return [x for x, own in pairs if own is kind]

    @cached_property
    def function(self) -> Function:
        (t, u, grad, rate, *_), outputs = self._physical
        m, dim, _ = grad.type.shape
        settings, state, previous = placeholder(5), placeholder(1 + dim, m), placeholder(m)
        weight, inverse = placeholder(), placeholder(dim, dim)
        vectors, given = [], {}
        for kind in Kind:
            values = [weight, inverse] * (kind is Kind.FIXED) + self._values(kind)
            ends = np.cumsum([0, *(math.prod(x.type.shape) for x in values)])
            vectors.append(placeholder(max(int(ends[-1]), 1)))
            for x, start, stop in zip(values, ends, ends[1:], strict=False):
                given[x] = shaped(vectors[-1][start:stop].reshape(x.type.shape), x.type.shape)
        given |= {
            t: settings[TIME],
            u: state[0][:, None],
            grad: (state[1:, :, None] * given[inverse][:, None]).sum(axis=0)[..., None],
            rate: (settings[SPEED] * (state[0] - previous))[:, None],
        }
        flux, source = (_regular(x, [u, grad, rate]) for x in outputs)
        if self.reads[0][0] or self.reads[1][1]:
            flux = flux + _upwinding(u, grad, flux, source, inverse, settings)
        along_axes = (inverse[:, None] * flux[None, ..., 0]).sum(axis=-1)
        terms = weight * pt.concatenate([-source.T, along_axes])
        terms = shaped(graph_replace(terms, given, strict=False), state.type.shape)
        return Function([settings, state, previous, *vectors], [terms])


def _regular(term: TensorVariable, unknowns: list[TensorVariable]) -> TensorVariable:
    """With a derivative where a gradient is zero, as it is at the start of most solves."""
    return regularised(term, unknowns[0], unknowns[1], excuses_stages=False).derivative


def _upwinding(
    u: TensorVariable,
    grad: TensorVariable,
    flux: TensorVariable,
    source: TensorVariable,
    inverse: TensorVariable,
    settings: TensorVariable,
) -> TensorVariable:
    """SUPG's flux, which raises the diffusion along each component's flow to a Peclet number of 1.

    The velocity `b` is what multiplies the component in its flux, and its gradient in its source.
    """
    added = []
    for c in range(u.type.shape[0]):
        level = graph_replace(flux, {grad: grad[c].set(0.0)}, strict=False)
        carried = -pt.stack([_slope(level[c, k], u)[c] for k in range(grad.type.shape[1])])
        carried = pt.switch(abs(carried) < np.inf, carried, 0.0)
        b = carried - _slope(source[c], grad)[c]
        is_flowing = (b**2).sum() > 1e-100
        b = pt.switch(is_flowing, b, 1.0)
        squared, crossing = (b**2).sum(), (inverse * b).sum(axis=1)
        # How often the flow passes a node: its speed over the element's length along it.
        simplex = settings[IS_SIMPLEX]
        frequency = pt.sqrt(((crossing**2).sum() + simplex * crossing.sum() ** 2) / (1 + simplex))
        (response,) = pull_back({flux[c].copy(): b[:, None]}, [grad])
        diffusion = (response[c, :, 0] * b).sum() / squared
        lack = pt.maximum(squared / (2 * frequency * settings[DEGREE]) - diffusion, 0.0)
        residual = (carried * grad[c, :, 0]).sum() - source[c, 0]
        added.append(pt.switch(is_flowing, lack * residual * b / squared, 0.0))
    return pt.stack(added)[..., None]


def _slope(entry: TensorVariable, unknown: TensorVariable) -> TensorVariable:
    return pull_back({entry.sum(): pt.constant(1.0)}, [unknown])[0][..., 0]


@cache
@in_float64
def kernel_of(integrand: Integrand) -> int:
    """The address of a kernel over the points of a chunk, whose elements run along the last axis.

    It reads the function's inputs. A `Task` writes the terms, or those and their Jacobian, or
    else reads the terms as cotangents and gives those of the inputs. The last two are added to.
    """
    function = integrand.function
    settings, state, previous, fixed, varying, shared = (x.type.shape for x in function.inputs)

    def pointwise(shape: tuple[int, ...]) -> Layout:
        return ("points", *shape, CHUNK)

    inputs = [settings, *map(pointwise, (state, previous, fixed, varying)), shared]
    jacobian = state[0], state[0], state[1], state[1]
    outputs = [*map(pointwise, (state, jacobian, state, previous, varying)), (*shared, CHUNK)]

    def body(settings: Block, *blocks: Block) -> None:
        for task in Task:
            with flow.when(ir.compare("eq", settings.at(TASK), float(task))):
                for q in flow.count(blocks[0].shape[0]):
                    for group in flow.count(CHUNK // ir.active().module.lanes):
                        own = [_in_lanes(x[q], group) for x in (*blocks[:4], *blocks[5:-1])]
                        arguments = [settings, *own[:4], blocks[4]]
                        _write(task, function, arguments, [*own[4:], _in_lanes(blocks[-1], group)])

    try:
        export(module := ir.Module(_LANES), "integrand", inputs, outputs, body)
    except ir.Unsupported:  # such as table lookups that differ between lanes
        export(module := ir.Module(), "integrand", inputs, outputs, body)
    return jit.load(module)["integrand"]


def _in_lanes(block: Block, group: ir.Value) -> Block:
    """One group of the elements on the last axis."""
    lanes = ir.active().module.lanes
    pointer = ir.offset(block.pointer, group * lanes)
    return Block(pointer, block.shape[:-1], block.strides[:-1], range(lanes) if lanes > 1 else None)


def _write(task: Task, function: Function, arguments: list[Block], results: list[Block]) -> None:
    given = [arrays.snapshot(x) for x in arguments]
    terms, jacobian, *cotangents = results
    if task is Task.PULLBACK:
        wanted = [False, True, True, False, True, True]
        found = function.adjoint.lower([*given, arrays.snapshot(terms)], wanted)
        values = [arrays.snapshot(x) for x in found if x is not None]
        for i, (block, value) in enumerate(zip(cotangents, values, strict=True)):
            arrays.assign(block, value, accumulate=i >= 2)
        return
    arrays.assign(terms, function.evaluate(*given))
    for slot, c in np.ndindex(terms.shape) if task is Task.JACOBIAN else ():
        seed = np.zeros(terms.shape)
        seed[slot, c] = 1
        row = function.adjoint.lower([*given, seed], [i == 1 for i in range(len(given))])[1]
        for (other, d), entry in np.ndenumerate(arrays.unrolled(row)):
            jacobian[slot, other, c, d] = entry
