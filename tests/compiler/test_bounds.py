"""No index and no shape makes generated code, or the Numba code that it calls, leave an array."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp, wrap_py
from pytensor.graph import Apply

from pymc_probnum.compiler.functions import placeholder
from tests.compiler.support import compiled

TABLE = np.array([1.0, 2.0, 4.0])
INSIDE, OUTSIDE = [-3, 0, 2], [3, -4, 1e9, -1e15, 1e300, np.inf, np.nan]


def lookups(v, i):
    """Each takes a table and an index, and gives a scalar."""
    pair = pt.stack([i, 0])
    return [
        v[i],
        v[pair].sum(),
        pt.outer(v, v)[pair, pair[::-1]].sum(),
        v[i].set(7.0).sum(),
        v[pair].inc(v[:2]) @ v,
    ]


def nested_lookups(v, i):
    w, j = v.type(), pt.lvector()
    pair = pt.stack([i, 0])
    steps = pytensor.scan(lambda k: v[k * pair].sum(), pt.ones(2, "int64"), return_updates=False)
    return [
        pt.outer(v, v)[:, pair].sum(),
        OpFromGraph([w, j], [w[j].sum()])(v, pair),
        pt.vectorize(lambda row, k: row[k], "(n),(m)->(m)")(
            pt.outer(v, v), pair * pt.ones((3, 1), int)
        ).sum(),
        steps.sum(),
    ]


def test_a_computed_index_out_of_range_gives_nan():
    v, i = placeholder(3), placeholder()
    outputs = lookups(v, i.astype("int64"))
    indices = [*INSIDE, *OUTSIDE]
    found = np.array(compiled([v, i], outputs)([TABLE] * len(indices), indices)).T
    reference = pytensor.function([v, i], outputs, mode="FAST_COMPILE")
    np.testing.assert_array_equal(found[:3], [reference(TABLE, k) for k in INSIDE])
    assert np.isnan(found[3:]).all()


@pytest.mark.parametrize("chosen", [[1], pytest.param(range(9), marks=pytest.mark.slow)], ids=str)
def test_so_it_does_where_the_graph_runs_through_numba(chosen):
    """Only one lookup at a time gets the bad index, so that no other's check hides it."""
    n = len(chosen)
    v, i = placeholder(3), placeholder(n)
    pairs = zip(chosen, i.astype("int64"), strict=True)
    output = pt.cumsum(pt.stack([(lookups(v, j) + nested_lookups(v, j))[k] for k, j in pairs]))
    indices = np.concatenate([k * np.eye(n) for k in [*INSIDE, 3, -4, 1e9, 1e18]])
    (found,) = compiled([v, i], [output], [(n,)])([TABLE] * len(indices), indices)
    reference = pytensor.function([v, i], output, mode="FAST_COMPILE")
    np.testing.assert_allclose(found[: 3 * n], [reference(TABLE, k) for k in indices[: 3 * n]])
    assert np.isnan(found[3 * n :]).all()


@pytest.mark.slow
def test_a_scan_stops_at_the_end_of_its_sequence():
    v, n = placeholder(3), placeholder()
    squares = pytensor.scan(pt.square, v, n_steps=n.astype("int64"), return_updates=False)
    (found,) = compiled([v, n], [squares.sum()])([TABLE] * 3, [2, 3, 4])
    np.testing.assert_array_equal(found, [5, 21, np.nan])


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_an_exception_in_a_python_op_gives_nan():
    @wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def root(x):
        if x < 0:
            raise ValueError("negative")
        return np.array(x**0.5)

    x = placeholder()
    np.testing.assert_array_equal(compiled([x], [root(x)])([4, -1, 9])[0], [2, np.nan, 3])


class ForgetLength(TypeCastingOp):
    """As `pm.Data` does, so that PyTensor itself checks nothing."""

    def make_node(self, x):
        return Apply(self, [x], [pt.dvector()])


@pytest.mark.parametrize(
    "build",
    [
        lambda y, data: y[1:].set(data),
        lambda y, data: y[np.arange(19)].inc(data),
        lambda y, data: data,
        lambda y, data: pt.specify_shape(data, 20) + y,
        lambda y, data: pt.alloc(data, 20),
        lambda y, data: pt.concatenate([y[None], data[None]])[0],
    ],
)
def test_data_of_the_wrong_length_are_refused(build):
    y, data = placeholder(20), placeholder(15)
    of_unknown_length = ForgetLength()(data)
    with pytest.raises(ValueError, match=r"shape \((1, )?15"):
        compiled([y, data], [build(y, of_unknown_length)], [(20,)])
