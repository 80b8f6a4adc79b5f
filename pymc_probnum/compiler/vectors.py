"""Works on a vector that is not small in wide instructions.

LLVM would make the same of a plain loop, but takes about ten milliseconds for each, and a stiff
step has hundreds. Each function here does nothing, and says so, where it does not apply.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from . import flow, ir
from .array_kinds import Lazy, is_small
from .ir import Unsupported, Value, active
from .memory import Block, Shape

_LONGEST, _WIDTH = 64, 16  # past that length, a loop takes this many entries at a time


def _applies(shape: Shape, *operands: Any) -> bool:
    def is_contiguous(x: Any) -> bool:
        if isinstance(x, Lazy):
            return x.shape == shape and all(map(is_contiguous, x.operands))
        return not isinstance(x, Block) or (x.shape, x.strides) == (shape, (1,))

    is_vector = len(shape) == 1 and not is_small(shape)
    return is_vector and active().module.lanes == 1 and all(map(is_contiguous, operands))


def _leading_power(n: int) -> int:
    return 1 << (int(n).bit_length() - 1)


def _stretches(length: int) -> Iterator[tuple[Any, int]]:
    """Starts and widths. Powers of two let a load take its value straight from a store."""
    start = 0
    if length > _LONGEST:
        yield from ((i * _WIDTH, _WIDTH) for i in flow.walk(length // _WIDTH))
        start = length - length % _WIDTH
    while start < length:
        yield start, (width := _leading_power(length - start))
        start += width


@contextmanager
def lanes(width: int) -> Iterator[None]:
    """Within a module of one lane, a stretch of code with more. It has routines of its own."""
    module = active().module
    memo = module.memo
    module.lanes, module.memo = width, memo.pop((lanes, width), {})
    try:
        yield
        memo[lanes, width] = module.memo  # after an exception, it may hold half a routine
    finally:
        module.lanes, module.memo = 1, memo


def _read(operand: Any, start: Any) -> Any:
    if isinstance(operand, Lazy):
        return operand.function(*(_read(x, start) for x in operand.operands))
    if isinstance(operand, Block):
        return ir.load(operand[start].pointer, wide=active().module.lanes > 1)
    return operand


def attempt(write: Callable[[], Any]) -> Any:
    """None, with nothing written, if an entry needs a branch or an index of its own."""
    routine = active()
    n_lines, n_known = len(routine.lines), len(routine.known)
    try:
        return write()
    except Unsupported:
        del routine.lines[n_lines:]
        while len(routine.known) > n_known:
            routine.known.popitem()
        return None


def assign(block: Block, operand: Any, accumulate: bool) -> bool:
    def write() -> bool:
        for start, width in _stretches(block.shape[0]):
            with lanes(width):
                entries = _read(operand, start)
                entries = _read(block, start) + entries if accumulate else ir.real(entries)
                ir.store(block[start].pointer, entries, wide=width > 1)
        return True

    return _applies(block.shape, block, operand) and bool(attempt(write))


def fold(combine: Callable[[Any, Any], Any], neutral: float, operand: Any, shape: Shape) -> Any:
    def write() -> Any:
        """What has been folded so far is halved until it is as narrow as the next stretch."""
        width = _WIDTH if shape[0] > _LONGEST else _leading_power(shape[0])
        with lanes(width):
            total = flow.Variable(neutral, wide=True)
        for start, next_width in _stretches(shape[0]):
            if next_width < width:
                narrow, width = narrowed(combine, total, width, next_width), next_width
                with lanes(width):
                    total = flow.Variable(narrow)
            with lanes(width):
                total.value = combine(total.value, _read(operand, start))
        return narrowed(combine, total, width, 1)

    return attempt(write) if _applies(shape, operand) else None


def narrowed(
    combine: Callable[[Any, Any], Any], total: flow.Variable, width: int, target: int
) -> Any:
    with lanes(width):
        x = total.value
    while width > target:
        vector, width = f"<{width} x double> {x.name}", width // 2
        with lanes(width):
            x = ir.real(combine(*(_part(vector, start, width) for start in (0, width))))
    return x


def _part(vector: str, start: int, width: int) -> Value:
    if width == 1:
        return ir.emit(ir.REAL, f"extractelement {vector}, i32 {start}")
    return shuffled(vector, vector, range(start, start + width))


def shuffled(first: str, second: str, picks: Sequence[int]) -> Value:
    """These lanes of two typed vectors, taken end to end."""
    mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {lane}' for lane in picks)}>"
    return ir.emit(ir.REAL, f"shufflevector {first}, {second}, {mask}", True)
