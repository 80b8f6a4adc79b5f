"""Reads SBML's MathML and the formulas of PEtab's tables, from the trees of their parsers."""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from itertools import pairwise
from numbers import Real
from typing import Any

import libsbml
import sympy
from petab.v1.math import sympify_petab

from pymc_probnum.petab.formula import (
    TIME,
    Formula,
    all_of,
    any_of,
    call,
    negation,
    negative,
    piecewise,
    reciprocal,
    truth,
)
from pymc_probnum.petab.network import unsupported


def rate_of(name: str) -> str:
    return f"rateOf({name})"


def _chained(compare: Callable[[Formula, Formula], Formula]) -> Callable[..., Formula]:
    return lambda *operands: all_of(*(compare(a, b) for a, b in pairwise(operands)))


def _folded(combine: Callable[[Formula, Formula], Formula]) -> Callable[..., Formula]:
    return lambda first, *others: reduce(combine, others, first)


def _quotient(a: Formula, b: Formula) -> Formula:
    return call("trunc", call("divide", a, b))


_PLAIN = ("divide", "power", "exp", "abs", "floor", "sign")
_RECIPROCALS = {
    "csc": "sin",
    "sec": "cos",
    "cot": "tan",
    "csch": "sinh",
    "sech": "cosh",
    "coth": "tanh",
}

# By their names in MathML.
_FUNCTIONS: dict[str, Callable[..., Formula]] = {
    **{name: partial(call, name) for name in _PLAIN},
    "plus": partial(call, "add"),
    "times": partial(call, "multiply"),
    "minus": lambda a, b=None: negative(a) if b is None else call("subtract", a, b),
    "root": lambda degree, x: call("power", x, reciprocal(degree)),
    "ln": partial(call, "log"),
    "log": lambda base, x: call("divide", call("log", x), call("log", base)),
    "ceiling": partial(call, "ceil"),
    "quotient": _quotient,
    "rem": lambda a, b: call("subtract", a, call("multiply", b, _quotient(a, b))),
    "max": _folded(partial(call, "maximum")),
    "min": _folded(partial(call, "minimum")),
    "lt": _chained(partial(call, "less")),
    "leq": _chained(partial(call, "less_equal")),
    "gt": _chained(lambda a, b: call("less", b, a)),
    "geq": _chained(lambda a, b: call("less_equal", b, a)),
    "eq": _chained(partial(call, "equal")),
    "neq": lambda a, b: negation(call("equal", a, b)),
    "and": all_of,
    "or": any_of,
    "not": negation,
    "xor": _folded(lambda a, b: call("equal", truth(a), negation(b))),
    "implies": lambda a, b: any_of(negation(a), b),
    "piecewise": lambda *x: piecewise(
        zip(x[::2], x[1::2], strict=False), x[-1] if len(x) % 2 else math.nan
    ),
}
for _name, _base in _RECIPROCALS.items():
    _FUNCTIONS |= {
        _base: partial(call, _base),
        f"arc{_base}": partial(call, f"arc{_base}"),
        _name: partial(lambda base, x: reciprocal(call(base, x)), _base),
        f"arc{_name}": partial(lambda base, x: call(f"arc{base}", reciprocal(x)), _base),
    }

_MATHML_NAMES = {
    getattr(libsbml, f"AST_{kind}{name.upper()}"): name
    for kind in ("", "FUNCTION_", "LOGICAL_", "RELATIONAL_")
    for name in _FUNCTIONS
    if hasattr(libsbml, f"AST_{kind}{name.upper()}")
}
_MATHML_CONSTANTS: dict[int, Formula] = {
    libsbml.AST_NAME_TIME: TIME,
    libsbml.AST_NAME_AVOGADRO: 6.02214179e23,
    libsbml.AST_CONSTANT_E: math.e,
    libsbml.AST_CONSTANT_PI: math.pi,
    libsbml.AST_CONSTANT_TRUE: 1.0,
    libsbml.AST_CONSTANT_FALSE: 0.0,
}


def from_mathml(
    element: Any, place: str, names: Mapping[str, Formula] | None = None, callers: tuple = ()
) -> Formula:
    """The mathematics of an SBML element, with the model's functions written out.

    Args:
        element: Anything that has `getMath`.
        place: What an error calls it.
        names: Local meanings of names.
        callers: The functions within whose definitions it lies.
    """
    model, names = element.getModel(), names or {}

    def read(node: Any) -> Formula:
        kind = node.getType()
        if kind == libsbml.AST_NAME:
            return names.get(node.getName(), node.getName())
        if kind in _MATHML_CONSTANTS:
            return _MATHML_CONSTANTS[kind]
        if kind == libsbml.AST_REAL_E:  # libSBML's own product is rounded twice
            return float(
                sympy.Rational(repr(node.getMantissa())) * sympy.S(10) ** node.getExponent()
            )
        if node.isNumber():
            return float(node.getValue())
        operands = [read(child) for child in _children(node)]
        if kind == libsbml.AST_FUNCTION:
            return _called(model, node.getName(), operands, place, callers)
        if kind == libsbml.AST_FUNCTION_RATE_OF and isinstance(operands[0], str):
            return rate_of(operands[0])
        if kind == libsbml.AST_FUNCTION_FACTORIAL and isinstance(operands[0], float):
            return math.gamma(operands[0] + 1)
        if kind not in _MATHML_NAMES:
            raise unsupported(f"{place} uses `{libsbml.formulaToL3String(node)}`")
        if not node.hasCorrectNumberArguments():
            raise ValueError(f"{place} gives `{_MATHML_NAMES[kind]}` {len(operands)} operands.")
        return _FUNCTIONS[_MATHML_NAMES[kind]](*operands)

    root = element.getBody() if callers else element.getMath()
    if root is None:
        raise ValueError(f"{place} has no formula.")
    return read(root)


def _children(node: Any) -> list[Any]:
    """libSBML holds a long sum or product as a chain of short ones."""
    kind, later = node.getType(), []
    while True:
        first, *others = [node.getChild(i) for i in range(node.getNumChildren())] or [None]
        later += others[::-1]
        if first is None:
            return later[::-1]
        if kind not in (libsbml.AST_PLUS, libsbml.AST_TIMES) or first.getType() != kind:
            return [first, *later[::-1]]
        node = first


def _called(model: Any, name: str, operands: list[Formula], place: str, callers: tuple) -> Formula:
    function = model.getFunctionDefinition(name)
    if function is None or function.getNumArguments() != len(operands):
        raise ValueError(
            f"{place} calls {name} with {len(operands)} arguments, but the model defines no such "
            "function."
        )
    # COPASI and Antimony write a stand-in for the body, and the true meaning as an annotation.
    if "sbml.org/annotations/" in function.getAnnotationString():
        raise unsupported(f"{place} calls {name}, a derivative or a random draw by annotation")
    if name in callers:
        raise unsupported(f"The function {name} is recursive")
    names = {function.getArgument(i).getName(): x for i, x in enumerate(operands)}
    return from_mathml(function, f"The function {name}", names, (*callers, name))


_SYMPY_NAMES = {
    **{name: name for name in _FUNCTIONS},
    **{f"a{name[3:]}": name for name in _FUNCTIONS if name.startswith("arc")},
    **{name.title(): name for name in ("abs", "max", "min", "and", "or", "not", "xor")},
    "Add": "plus",
    "Mul": "times",
    "Pow": "power",
    "StrictLessThan": "lt",
    "LessThan": "leq",
    "StrictGreaterThan": "gt",
    "GreaterThan": "geq",
    "Equality": "eq",
    "Unequality": "neq",
}


def from_table(cell: Any, place: str) -> Formula:
    """A number, PEtab's text for a formula, or the SymPy tree that `petab` has made of that."""

    def read(x: Any) -> Formula:
        if isinstance(x, sympy.Symbol):
            return TIME if x.name == "time" else x.name
        if x is sympy.true or x is sympy.false:
            return float(bool(x))
        if x.is_Atom and x.is_extended_real:
            return float(x)
        if isinstance(x, sympy.Piecewise):
            return piecewise([(read(a), read(b)) for a, b in x.args], math.nan)
        name, operands = type(x).__name__, [read(part) for part in x.args]
        if name == "log":
            return _FUNCTIONS["log" if operands[1:] else "ln"](*operands[::-1])
        if name == "ITE":
            return call("where", *operands)
        if name not in _SYMPY_NAMES:
            raise unsupported(f"{place} uses `{x}`")
        return _FUNCTIONS[_SYMPY_NAMES[name]](*operands)

    if cell is None or cell != cell or cell == "":
        raise ValueError(f"{place} is empty, but a number or a formula is needed.")
    if isinstance(cell, Real) and not isinstance(cell, sympy.Basic):
        return float(cell)
    if isinstance(cell, str):
        try:
            cell = sympify_petab(cell.replace("**", "^"))
        except (ValueError, TypeError, AssertionError) as error:
            raise ValueError(f"{place} is {cell!r}, which is no PEtab formula. {error}") from None
    return read(cell)
