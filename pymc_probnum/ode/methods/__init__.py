"""The methods. Each pairs a formula, which takes one step, with a control, which places them."""

from .named import (
    RK4,
    Auto,
    Euler,
    FixedStep,
    Heun,
    ImplicitEuler,
    ImplicitMidpoint,
    Method,
    Rosenbrock,
    Tsit5,
    Vern9,
)

__all__ = [
    "RK4",
    "Auto",
    "Euler",
    "FixedStep",
    "Heun",
    "ImplicitEuler",
    "ImplicitMidpoint",
    "Method",
    "Rosenbrock",
    "Tsit5",
    "Vern9",
]
