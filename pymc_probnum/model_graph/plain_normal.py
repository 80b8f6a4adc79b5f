"""What an `InflatedNormal` becomes when its solver noise is switched off."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import _logprob
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable


class PlainNormalRV(RandomVariable):
    """Independent normal entries that, as in a mixture, count as one draw. Data may have gaps."""

    name = "plain_normal"

    def rng_fn(self, rng: np.random.Generator, mean: Any, sigma: Any, size: Any) -> np.ndarray:
        core = mean.shape[mean.ndim - self.ndim_supp :]
        return rng.normal(mean, sigma, None if size is None else (*size, *core))


def plain_normal(
    mean: TensorVariable, sigma: TensorVariable, size: TensorVariable, dtype: str
) -> TensorVariable:
    core = f"({','.join(f'n{axis}' for axis in range(mean.ndim))})"
    op = PlainNormalRV(signature=f"{core},{core}->{core}", dtype=dtype)
    rng = pt.random.shared_rng(seed=None)
    return op(mean, pt.full_like(mean, sigma), size=size, rng=rng, return_next_rng=True)[1]


@_logprob.register(PlainNormalRV)
def _logp(
    op: PlainNormalRV, values: Any, rng: Any, size: Any, mean: Any, sigma: Any, **_: Any
) -> TensorVariable:
    gaps = pt.isnan(values[0])
    terms = pm.logp(pm.Normal.dist(mean, pt.switch(gaps, 1.0, sigma)), values[0])
    return pt.switch(gaps, 0.0, terms).sum(axis=tuple(range(-op.ndim_supp, 0)))
