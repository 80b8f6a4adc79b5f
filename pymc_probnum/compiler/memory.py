"""Strided views of memory in generated code."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import foreign, ir
from .ir import POINTER, REAL, Value, active, real

type Shape = tuple[Any, ...]


def _row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _masked(verb: str) -> str:
    lanes = active().module.lanes
    return f"llvm.masked.{verb}.v{lanes}f64.v{lanes}p0"


@dataclass(frozen=True, eq=False)
class Block:
    """A strided view of memory. Its leading length may be a `Value`.

    Attributes:
        lanes: How far each lane's entry lies from the pointer; None if all lanes share one.
    """

    pointer: Value
    shape: Shape
    strides: Shape
    lanes: Value | range | None = None

    @classmethod
    def over(cls, pointer: Value, shape: Shape) -> "Block":
        return cls(pointer, tuple(shape), _row_major(shape))

    @classmethod
    def new(cls, shape: Shape, pointer: Value | None = None) -> "Block":
        """Scratch memory, with the lanes of each entry side by side."""
        lanes = active().module.lanes
        pointer = ir.allocate(math.prod(shape) * lanes) if pointer is None else pointer
        strides = tuple(stride * lanes for stride in _row_major(shape))
        return cls(pointer, tuple(shape), strides, range(lanes) if lanes > 1 else None)

    def __getitem__(self, position: Any) -> "Block":
        """The view at a position along the leading axes."""
        position = position if isinstance(position, tuple) else (position,)
        pointer = ir.offset(self.pointer, sum(map(operator.mul, position, self.strides)))
        return Block(
            pointer, self.shape[len(position) :], self.strides[len(position) :], self.lanes
        )

    def __setitem__(self, position: Any, value: Any) -> None:
        pointer, value = self[position].pointer, real(value)
        if isinstance(self.lanes, Value):
            wide = Value(ir.text(value, True), REAL, True)
            ir.call("void", _masked("scatter"), wide, *self._in_each_lane(pointer))
        else:
            ir.store(pointer, value, wide=self.lanes is not None)

    def at(self, *position: Any) -> Value:
        pointer = self[position].pointer
        if isinstance(self.lanes, Value):
            otherwise = Value("poison", REAL, True)
            return ir.call(
                REAL, _masked("gather"), *self._in_each_lane(pointer), otherwise, wide=True
            )
        return ir.load(pointer, wide=self.lanes is not None)

    def _in_each_lane(self, pointer: Value) -> tuple[Value, Value, Value]:
        """The addresses, alignment and mask that a gather or scatter takes."""
        source = f"getelementptr double, {ir.typed(pointer)}, {ir.typed(self.lanes)}"
        everywhere = Value("splat (i1 true)", ir.FLAG, True)
        return ir.emit(POINTER, source, True), Value("8", ir.INT32), everywhere

    @property
    def T(self) -> "Block":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def broadcast(self, shape: Shape) -> "Block":
        """This block if it has that shape, or else its one entry everywhere."""
        return (
            self if self.shape == shape else replace(self, shape=shape, strides=(0,) * len(shape))
        )

    def offsets(self) -> np.ndarray:
        """Each entry's distance from the pointer."""
        steps = (np.arange(n) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return np.asarray(sum(np.ix_(*steps)))

    def view(self, offsets: np.ndarray) -> "Block | None":
        """The entries at these distances from the pointer, if they are evenly spaced."""
        first = int(offsets.flat[0])
        strides = tuple(
            int(offsets.take(min(1, n - 1), axis).flat[0]) - first
            for axis, n in enumerate(offsets.shape)
        )
        view = Block(self.pointer, offsets.shape, strides, self.lanes)
        if not np.array_equal(view.offsets() + first, offsets):
            return None
        return replace(view, pointer=ir.offset(self.pointer, first))

    def memory(self) -> "Block":
        """All that lies behind the pointer, to be indexed by distance."""
        return Block(self.pointer, (None,), (1,), self.lanes)


def table(constant: np.ndarray) -> Block:
    return _constant(np.array(constant, dtype=float, order="C"), constant.shape)


def is_table(x: Any) -> bool:
    return isinstance(x, Block) and x.pointer.name.startswith("@")


def late_table(read: Callable[[Any], Any], shape: Shape = ()) -> Block:
    """Numbers that are `read` from what the module is loaded with. Their count may be None."""
    return _constant(foreign.Late(lambda given: np.array(read(given), dtype=float)), shape)


def _constant(numbers: np.ndarray | foreign.Late, shape: Shape) -> Block:
    name, size = foreign.external(numbers), math.prod(n or 0 for n in shape)
    active().module.declarations[name] = f"@{name} = external constant [{size} x double]"
    return Block.over(Value(f"@{name}", POINTER), shape)


class Indices:
    """A constant table of positions, as compact as it can be."""

    def __init__(self, positions: np.ndarray) -> None:
        self._bits = 16 if positions.max(initial=0) < 2**16 else 32
        name = foreign.external(np.array(positions, f"uint{self._bits}", order="C"))
        declaration = f"@{name} = external constant [{len(positions)} x i{self._bits}]"
        active().module.declarations[name] = declaration
        self._pointer = Value(f"@{name}", POINTER)

    def __getitem__(self, place: Any) -> Value:
        kind = f"i{self._bits}"
        source = f"getelementptr inbounds {kind}, {ir.typed(self._pointer)}, {ir.typed(place)}"
        entry = ir.emit(kind, f"load {kind}, {ir.typed(ir.emit(POINTER, source))}")
        return ir.emit(ir.INDEX, f"zext {ir.typed(entry)} to i64")
