"""Registration with PyTensor's JAX backend that never imports JAX itself."""

from collections.abc import Callable

import wrapt


def register_jax[F: Callable](op_class: type) -> Callable[[F], F]:
    """Like `jax_funcify.register`, but deferred until someone loads the JAX backend."""

    def defer(funcify: F) -> F:
        wrapt.register_post_import_hook(
            lambda backend: backend.jax_funcify.register(op_class)(funcify),
            "pytensor.link.jax.dispatch",
        )
        return funcify

    return defer
