"""Moved to `jax_dispatch`."""

from .jax_dispatch import register_jax

__all__ = ["register_jax"]
