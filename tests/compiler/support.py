"""Compiles a graph by itself, with no time loop around it."""

import numpy as np

from pymc_probnum.backends import runtime
from pymc_probnum.backends.kernel_op import export
from pymc_probnum.compiler import arrays, flow, ir, jit
from pymc_probnum.compiler.functions import Function, shaped
from pymc_probnum.compiler.memory import Block


def module_for(inputs, outputs, shapes, lanes=1):
    """A kernel that applies the graph to each row. With several lanes, that is their last axis."""
    function = Function(inputs, list(map(shaped, outputs, shapes)))

    def body(*blocks):
        for row in flow.count(blocks[0].shape[0]):
            views = [Block.new(x.shape[1:-1], x[row].pointer) for x in blocks]
            results = function.lower(views[: len(inputs)], [True] * len(outputs))
            for view, result in zip(views[len(inputs) :], results, strict=True):
                arrays.assign(view, result)

    given = [("rows", *x.type.shape, lanes) for x in inputs]
    found = [("rows", *shape, lanes) for shape in shapes]
    export(module := ir.Module(lanes), "kernel", given, found, body)
    return module


def compiled(inputs, outputs, shapes=None, lanes=1):
    """A function of arrays that each have one more axis than the graph's, in front."""
    shapes = shapes or [var.type.shape for var in outputs]
    address = jit.load(module_for(inputs, outputs, shapes, lanes))["kernel"]

    def run(*values):
        n = len(values[0])
        grouped = [np.reshape(x, (-1, lanes, *np.shape(x)[1:])) for x in values]
        given = [np.array(np.moveaxis(x, 1, -1), float, order="C") for x in grouped]
        found = [np.empty((n // lanes, *shape, lanes)) for shape in shapes]
        runtime.run(address, given, found)
        return [np.moveaxis(x, -1, 1).reshape(n, *x.shape[1:-1]) for x in found]

    return run
