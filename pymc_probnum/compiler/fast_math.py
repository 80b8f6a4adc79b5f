"""Exponentials and logarithms that are faster than the C library's.

docs/benchmarks/hand-written.md says what each gains.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import batched
from typing import Any

from . import ir
from .ir import INDEX, REAL, Routine, Value, active, index, instruction, is_wide, real, select, text
from .scalars import absolute, exactly, floor, intrinsic, larger, smaller

# As an integer, the bits of x = (1 + m) 2^e are (e + 1023 + m) 2^52, and m is near log2(1 + m).
_MANTISSA_BITS, _BIAS = 52, 1023
_ONE = 2.0**_MANTISSA_BITS
_ROUGH_BIAS = _BIAS - 0.043  # log2(1 + m) - m runs from 0 to 0.086

# log(2) in two parts. The first ends in zeros, so that its product with a whole number is exact.
_LOG2_HEAD, _LOG2_TAIL = 0.6931471803691238, 1.9082149292705877e-10
_UNDERFLOW, _OVERFLOW = -746.0, 710.0  # beyond these, exp is 0 or inf
_EXP_DEGREE = 13
_EXPM1_DEGREE, _EXPM1_RADIUS = 10, 0.125
_FEWEST_IN_VECTOR = 3


def _bits(x: Value) -> Value:
    return instruction(INDEX, "bitcast {t} {0} to {r}", x)


def _from_bits(bits: Value) -> Value:
    return instruction(REAL, "bitcast {t} {0} to {r}", bits)


def rough_log2(x: Any) -> Value:
    """The logarithm to within 0.05, read off the bits of `x`."""
    return real(_bits(real(x))) * (1 / _ONE) - _ROUGH_BIAS


def rough_exp2(x: Any) -> Value:
    """The inverse of `rough_log2`, for `x` within 1000 of zero."""
    return _from_bits(index(x * _ONE + _ROUGH_BIAS * _ONE))


def vector_exp(x: Any) -> Any:
    """exp(x) = 2^k exp(r), where r = x - k log(2) is small enough for a Taylor series.

    It is within two units in the last place. The C library's is faster, but does not vectorise.
    """
    fma = partial(intrinsic, "fmuladd")
    x = smaller(larger(real(x), _UNDERFLOW), _OVERFLOW)
    k = intrinsic("rint", x * (1 / math.log(2)))
    r = fma(k, -_LOG2_TAIL, fma(k, -_LOG2_HEAD, x))
    # Estrin's scheme pairs the terms as a + b r, those pairs as A + B r^2, and so on.
    terms: list[Any] = [1 / math.factorial(n) for n in range(2, _EXP_DEGREE + 1)]
    power = r
    while len(terms) > 1:
        terms = [fma(p[1], power, p[0]) if len(p) == 2 else p[0] for p in batched(terms, 2)]
        power = power * power
    series = fma(fma(terms[0], r, 1.0), r, 1.0)
    # 2^k in two factors, so that the result can overflow and underflow as it should.
    half = floor(k * 0.5)
    return exactly("fmul", exactly("fmul", series, _two_to(half)), _two_to(k - half))


def _two_to(whole: Value) -> Value:
    """Adding 2^52 leaves a whole number in the low bits, and a shift makes those the exponent."""
    biased = _bits(exactly("fadd", whole, _ONE + _BIAS))
    return _from_bits(instruction(INDEX, "shl {t} {0}, {1}", biased, _MANTISSA_BITS))


def _key(x: Any) -> str:
    return f"exp {text(real(x))}"


def exp(x: Any) -> Any:
    if is_wide(x):
        return vector_exp(x)
    known = active().known
    return known[_key(x)] if _key(x) in known else intrinsic("exp", x)


def prepare_exponentials(arguments: Sequence[Value]) -> None:
    """Compute several exponentials in one vector, where `exp` will find them."""
    routine = active()
    pending = {_key(x): real(x) for x in arguments if _key(x) not in routine.known}
    if routine.module.lanes > 1 or len(pending) < _FEWEST_IN_VECTOR:
        return
    for keys in batched(pending, 8):
        width = 4 if len(keys) <= 4 else 8
        vector = ir.allocate(width)
        for lane in range(width):
            ir.store(ir.offset(vector, lane), pending[keys[lane]] if lane < len(keys) else 0.0)
        _exp_in_place(width)(vector)
        routine.known.update({key: ir.load(ir.offset(vector, i)) for i, key in enumerate(keys)})


def _exp_in_place(width: int) -> Routine:
    """A routine of the same module, but with `width` lanes. LLVM inlines it."""
    module, key = active().module, (_exp_in_place, width)
    if key not in module.memo:
        with Routine(replace(module, lanes=width), 1) as module.memo[key]:
            (vector,) = module.memo[key].arguments
            ir.store(vector, vector_exp(ir.load(vector, wide=True)), wide=True)
    return module.memo[key]


def expm1(x: Any) -> Any:
    """Shares `exp(x)` with its derivative. Near zero it is x (1 + x/2 (1 + x/3 (1 + ...)))."""
    series = reduce(lambda tail, n: 1 + x / n * tail, range(_EXPM1_DEGREE, 1, -1), 1.0)
    return select(absolute(x) < _EXPM1_RADIUS, x * series, exp(x) - 1)
