"""Every rule of the compiler against PyTensor's own evaluation, on awkward values."""

import itertools

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor import scalar as ps
from pytensor.graph import vectorize_graph
from pytensor.tensor.math import MulWithoutZeros, ProdWithoutZeros

from pymc_probnum.compiler import functions, scalar_rules
from pymc_probnum.compiler.functions import placeholder
from tests.compiler.support import compiled
from tests.support import PYTHON

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIZES = [0, 5e-324, 1e-300, 1e-20, 0.1, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 24, 709.9, 746, 1e17, 1e308]
RANDOM = np.random.default_rng(0).lognormal(0, 5, 5)
EDGES = {
    "float64": np.r_[np.outer([1, -1], [*SIZES, *RANDOM, np.inf]).ravel(), np.nan],
    "int64": np.array([-300, -7, -2, -1, 0, 1, 2, 3, 7, 130]),
    "bool": np.array([False, True]),
}
OPS = {type(op): op for op in vars(ps).values() if isinstance(op, ps.ScalarOp)}
OPS[MulWithoutZeros] = ProdWithoutZeros().scalar_op
TERNARY = (ps.Switch, ps.Clip)


@pytest.fixture(autouse=True)
def never_through_numba(monkeypatch):
    monkeypatch.setattr(functions, "call_through_numba", lambda *_: pytest.fail("not lowered"))


def compare(inputs, outputs, rows, lanes=1):
    """`outputs` maps a name to a graph, and each of `rows` holds many values of one input."""
    stacks = [pt.tensor(dtype="float64", shape=(None, *x.type.shape)) for x in inputs]
    graphs = vectorize_graph(list(outputs.values()), dict(zip(inputs, stacks, strict=True)))
    expected = pytensor.function(stacks, graphs, mode=PYTHON, on_unused_input="ignore")(*rows)
    found = compiled(inputs, list(outputs.values()), lanes=lanes)(*rows)
    faults = []
    for name, ours, theirs in zip(outputs, found, expected, strict=True):
        # SciPy's erfc loses digits in its tail.
        rtol = 1e-6 if theirs.dtype == "float32" else 1e-13 if name == "Erfc" else 4e-15
        is_wrong = ~np.isclose(ours, theirs, rtol=rtol, atol=1e-307, equal_nan=True)
        for at in np.argwhere(is_wrong)[:3]:
            arguments = [x[tuple(at[: x.ndim])] for x in rows]
            faults.append(f"{name} at {arguments}: {ours[tuple(at)]}, not {theirs[tuple(at)]}")
    assert not faults, "\n".join(faults)


def every_rule(a, b, c):
    """Each rule that PyTensor accepts for these dtypes, but bitwise ones, which are not lowered."""
    outputs = {}
    for kind in scalar_rules._RULES:
        op = OPS[kind]
        operands = (a, b, c)[: 3 if kind in TERNARY else 1 if op.nin == 1 else 2]
        if kind is ps.Pow and "float64" not in (a.dtype, b.dtype):
            operands = a, abs(b) % 4  # NumPy raises for a negative power, and overflows
        if kind is ps.Softplus and a.dtype == "bool":
            continue  # PyTensor itself raises
        try:
            result = pt.elemwise.Elemwise(op)(*operands)
        except (TypeError, NotImplementedError):
            continue
        if result.dtype == "bool" or not isinstance(op, ps.UnaryBitOp | ps.BinaryBitOp):
            outputs[kind.__name__] = result
    return outputs


@pytest.mark.parametrize(
    ("dtypes", "shape", "lanes"),
    [
        (("float64", "float64"), (), 1),
        (("float64", "float64"), (4,), 1),  # exponentials share a vector
        (("float64", "float64"), (16,), 1),  # loops
        (("float64", "float64"), (), 4),
        (("int64", "int64"), (), 1),
        (("bool", "bool"), (), 1),
        (("float64", "int64"), (), 1),
        (("bool", "float64"), (), 1),
    ],
    ids=str,
)
def test_every_scalar_rule(dtypes, shape, lanes):
    inputs = [placeholder(*shape) for _ in range(3)]
    dtypes = (*dtypes, dtypes[1])
    pairs = np.array(list(itertools.product(*(EDGES[dtype] for dtype in dtypes[:2]))), float)
    pairs = np.resize(pairs, (16 * len(pairs) if len(pairs) < 1000 else 16 * 140, 2))
    third = np.random.default_rng(0).choice(EDGES[dtypes[2]], len(pairs))
    rows = [np.reshape(x, (-1, *shape)).astype(float) for x in (*pairs.T, third)]
    outputs = every_rule(*map(pt.cast, inputs, dtypes))
    if dtypes[0] == "float64":
        assert len(outputs) >= len(scalar_rules._RULES) - 4  # the four bitwise rules
    compare(inputs, outputs, rows, lanes)


def test_constant_operands():
    """They are folded, and small powers are unrolled."""
    x, outputs = placeholder(), {}
    for exponent in [*np.arange(-3, 4.5, 0.5), 0.3, 16, 17, np.inf, np.nan]:
        outputs[f"x ** {exponent}"] = x ** np.float64(exponent)
    for c in np.array([1, -1, 0.1, 24, 1e308, 5e-324, np.inf, -np.inf, np.nan]):
        for op in [pt.add, pt.sub, pt.mul, pt.true_div, pt.mod, pt.floor_div, pt.maximum, pt.lt]:
            outputs[f"{op}(x, {c})"], outputs[f"{op}({c}, x)"] = op(x, c), op(c, x)
    # A known entry beside an unknown one meets a rule as a Python number.
    for c in np.array([-1, 1e308, np.nan]):
        mixed = pt.stack([x, c])
        for name, result in every_rule(mixed, mixed, mixed).items():
            outputs[f"{name}({c})"] = result[1]
    compare([x], outputs, [EDGES["float64"]])


def test_casts_and_the_sign_of_an_integer_zero():
    x = placeholder()
    whole = x.astype("int64")
    outputs = {dtype: whole.astype(dtype) for dtype in ["bool", "int8", "uint8", "int16", "uint32"]}
    outputs |= {"truncated": whole, "bool of float": x.astype("bool")}
    zeros = [whole, -whole, whole * -3, whole % -1, whole // -400]
    outputs |= {f"1 / zero {i}": 1 / zero for i, zero in enumerate(zeros)}
    compare([x], outputs, [np.array([-300.7, -129, -1, -0.5, -0.0, 0, 0.9, 127, 128, 70000.2])])


def test_remainders_of_near_multiples():
    rng = np.random.default_rng(0)
    b = rng.choice([0.1, 0.3, 1 / 3, 24, -0.7, 1e-9], 20_000)
    a = b * rng.integers(-(10 ** rng.integers(1, 15, len(b))), 1000)
    a = np.nextafter(a, a + rng.choice([-1, 0, 1], len(b)))
    x, y = placeholder(), placeholder()
    np.testing.assert_array_equal(compiled([x, y], [x // y, x % y])(a, b), np.divmod(a, b))


@pytest.mark.parametrize("n", [3, 14])
def test_reductions_and_searches(n):
    rng, x = np.random.default_rng(n), placeholder(n)
    values = [0, -0.0, 1, -2, 0.5, np.inf, -np.inf, np.nan]
    rows = rng.choice(values, (400, n), p=[0.3, 0.2, 0.15, 0.15, 0.14, 0.02, 0.02, 0.02])
    rows[0], rows[1] = 0, np.nan
    outputs = {f.__name__: f(x) for f in [pt.sum, pt.prod, pt.max, pt.min, pt.all, pt.any, pt.mean]}
    outputs |= {f"{f.__name__} of flags": f(x > 0) for f in [pt.sum, pt.prod, pt.max, pt.min]}
    outputs |= {"nonzeros": ProdWithoutZeros()(x), "dot": x @ x[::-1]}
    compare([x], outputs, [rows])

    rows, points = np.sort(rows), np.array(values)
    sides = ["left", "right"]
    found = compiled([x], [pt.searchsorted(x, points, side) for side in sides], [(8,)] * 2)(rows)
    for ours, side in zip(found, sides, strict=True):
        np.testing.assert_array_equal(ours, [np.searchsorted(row, points, side) for row in rows])
