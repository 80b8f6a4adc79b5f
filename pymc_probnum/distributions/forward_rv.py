"""What the random variables of a forward model share: their inputs, sizes and support points."""

from collections.abc import Sequence
from typing import Any, Protocol

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import _change_dist_size, convert_shape, convert_size
from pytensor.compile import optdb
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Apply, Constant, FunctionGraph, Variable, ancestors, vectorize_graph
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import ForwardModel, Randomisable, parameters_of
from pymc_probnum.inputs import current_shape, current_value, model_in_context
from pymc_probnum.noise import LocalErrorNoise, Noise

DEFAULT_NOISE = LocalErrorNoise()

type Size = tuple[Any, ...]


class Law(Protocol):
    """A distribution, written in the variables that its forward model was built from."""

    @property
    def parameters(self) -> tuple[Variable, ...]:
        """Those variables."""

    @property
    def mean(self) -> TensorVariable:
        """One draw's mean if the solver made no error."""

    def draw(self, rng: Variable, size: Size) -> tuple[Variable, TensorVariable]:
        """The next generator, and independent draws along the leading axes `size`."""


class ForwardRV(SymbolicRandomVariable):
    """A multivariate random variable: one draw spans all of a forward model's outputs.

    Its inputs are a generator, the size, and what has become of each of the law's parameters.
    Those differ from the parameters once a model is copied, as by `pm.do`.
    """

    def __init__(self, law: Law, size: TensorVariable) -> None:
        self.law, self.parameters = law, law.parameters
        rng = pt.random.shared_rng(seed=None)
        outputs = list(law.draw(rng, tuple(size)))
        given = ["[rng]", "[size]", *(_core(f"p{i}", x) for i, x in enumerate(law.parameters))]
        signature = f"{','.join(given)}->[rng],{_core('n', law.mean)}"
        super().__init__([rng, size, *law.parameters], outputs, extended_signature=signature)

    # PyMC's own version would refuse a variable of `pymc.dims` as an input.
    make_node = OpFromGraph.make_node

    @classmethod
    def build(
        cls,
        law: Law,
        size: Size,
        rng: Variable | None = None,
        inputs: Sequence[Variable] | None = None,
    ) -> TensorVariable:
        vector = pt.as_tensor(size, dtype="int64", ndim=1)
        rng = pt.random.shared_rng(seed=None) if rng is None else rng
        return cls(law, vector)(rng, vector, *(law.parameters if inputs is None else inputs))

    def update(self, node: Apply) -> dict[Variable, Variable]:
        return {node.inputs[0]: node.outputs[0]}


def _core(prefix: str, var: Variable) -> str:
    return f"({','.join(f'{prefix}_{axis}' for axis in range(var.type.ndim))})"


@_support_point.register(ForwardRV)
def _noise_free(
    op: ForwardRV, rv: TensorVariable, rng: Variable, size: TensorVariable, *inputs: Variable
) -> TensorVariable:
    (mean,) = FrozenFunctionGraph.from_io(op.parameters, [op.law.mean]).bind(inputs)
    return pt.broadcast_to(mean, (*size, *mean.shape))


@_change_dist_size.register(ForwardRV)
def _resized(op: ForwardRV, rv: TensorVariable, new_size: Size, expand: bool) -> TensorVariable:
    _, old_size, *inputs = rv.owner.inputs
    return op.build(op.law, (*new_size, *old_size) if expand else new_size, inputs=inputs)


@node_rewriter([ForwardRV])
def _inline(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return inline_ofg_node(node)


# PyTensor inlines only when it optimises. An interpreted draw would wait for the C++ compiler.
optdb.register("inline_forward_rv", dfs_rewriter(_inline), "minimum_compile", position=-0.01)


def ensemble(forward: Randomisable, noise: Noise, normals: TensorVariable) -> TensorVariable:
    """One perturbed solution for each leading index of `normals`."""
    one = pt.tensor(dtype="float64", shape=forward.noise_shape(noise))
    return vectorize_graph(forward.perturbed(noise, one), {one: normals.astype("float64")})


def draw_solutions(
    forward: Randomisable, noise: Noise, rng: Variable, size: Size
) -> tuple[Variable, TensorVariable]:
    shape = (*size, *forward.noise_shape(noise))
    rng, normals = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
    return rng, ensemble(forward, noise, normals)


def model_variables(
    forward: Randomisable, outputs: list[TensorVariable], argument: TensorVariable
) -> tuple[Variable, ...]:
    """The variables through which the rest of the model enters functions of `argument`."""
    # `sigma` or the noise may read a Deterministic that is younger than the forward model.
    model = model_in_context()
    named = () if model is None else model.named_vars.values()
    boundary = {*parameters_of(forward, outputs), *named} - {argument}
    reached = ancestors(outputs, blockers=boundary)
    return tuple(var for var in reached if var in boundary and not isinstance(var, Constant))


def require_kinds(forward: Any, noise: Any) -> None:
    if not isinstance(forward, ForwardModel):
        raise TypeError(
            f"`forward` is a {type(forward).__name__}, but a forward model is needed. "
            "Pass the ODE or Diffusion itself, not the result of its solve()."
        )
    if not isinstance(forward, Randomisable):
        raise TypeError(
            f"`forward` is a {type(forward).__name__}, which takes no solver noise. Use its "
            "solve() and check the fit with check_solver, or wrap it in a Simulator."
        )
    if not isinstance(noise, Noise):
        raise TypeError(f"`noise` is {noise!r}; pass a randomisation, such as LocalErrorNoise().")


def replicates(
    one: TensorVariable, size: Any, shape: Any, dims: Sequence[str] | None = None
) -> Size:
    """The lengths of the axes in front of `one` draw, from PyMC's three ways to give them."""
    size, shape = convert_size(size), convert_shape(shape)
    if size is not None and shape is not None:
        raise ValueError(f"Both `size`, {size}, and `shape`, {shape}, are given; pass only one.")
    if shape is not None:
        size = _leading(shape, one, "shape")
    if dims is not None:
        known = pm.modelcontext(None).dim_lengths
        leading = _leading([known.get(dim) for dim in dims], one, "dims")
        size = leading if size is None else size
    if any(length is None for length in size or ()):
        raise ValueError(
            f"`dims` is {dims}, but one solution has {one.ndim} dimensions. Give those in front "
            "of it coords, or a length through `size`."
        )
    return size or ()


def _leading(shape: Sequence[Any], one: TensorVariable, name: str) -> Size:
    """What `shape` has in front of the shape of `one`. Its lengths may be tensors, or None."""
    needed = current_shape(one) or one.type.shape
    given = tuple(known_length(length) for length in shape)
    if not ends_in(given, needed):
        raise ValueError(
            f"`{name}` gives the shape {given}, but it must end in {needed}, which the forward "
            "model fixes. Further axes in front of that hold independent replicates."
        )
    return tuple(shape[: len(shape) - one.ndim])


def ends_in(shape: Sequence[int | None], end: Sequence[int | None]) -> bool:
    """An unknown length, None, matches any."""
    pairs = zip(shape[::-1], end[::-1], strict=False)
    return len(shape) >= len(end) and all(n == m or None in (n, m) for n, m in pairs)


def known_length(length: Any) -> int | None:
    if isinstance(length, Variable):
        length = current_value(pt.as_tensor(length, allow_xtensor_conversion=True))
    return None if length is None else int(length)
