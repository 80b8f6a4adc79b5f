"""The time-stepping methods. Each writes its step once, as PyTensor mathematics."""

from .base import (
    RK4,
    Euler,
    FixedStep,
    Heun,
    ImplicitEuler,
    ImplicitMidpoint,
    Method,
    Rosenbrock,
    Tsit5,
)

__all__ = [
    "RK4",
    "Euler",
    "FixedStep",
    "Heun",
    "ImplicitEuler",
    "ImplicitMidpoint",
    "Method",
    "Rosenbrock",
    "Tsit5",
]
