"""What generated code needs to work with C, and with memory outside its module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .ir import FLAG, POINTER, Value, active, emit, instruction, typed


@dataclass(frozen=True)
class Late:
    """An external that is made anew whenever its module is loaded, from what that is `given`."""

    make: Callable[[Any], Any]


def is_nonzero(x: Value) -> Value:
    """`flag`, for a pointer or a C `int`."""
    return emit(FLAG, f"icmp ne {typed(x)}, zeroinitializer")


def is_equal(a: Value, b: Any) -> Value:
    """`compare("eq", a, b)`, for C's `int`s."""
    return instruction(FLAG, "icmp eq {t} {0}, {1}", a, b)


def string(message: str) -> Value:
    """A pointer to a C string."""
    data, declarations = message.encode() + b"\0", active().module.declarations
    name = f"@string{len(declarations)}"
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    declarations[name] = f'{name} = private constant [{len(data)} x i8] c"{escaped}"'
    return Value(name, POINTER)


def external_data(thing: Any) -> Value:
    """A pointer to memory outside the module, which may change while the code runs."""
    name = external(thing)
    active().module.declarations[name] = f"@{name} = external global [0 x i64]"
    return Value(f"@{name}", POINTER)


def external(thing: Any) -> str:
    """A symbol for a table or a function that lives outside the module."""
    externals = active().module.externals
    name = f"pymc_probnum_external{len(externals)}"
    externals[name] = thing
    return name
