import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import skfem
from pytensor.compile.mode import Mode
from scipy.spatial import Delaunay

PYTHON = Mode("py", None)  # the kernels still run compiled; only the graph around them does not

MESHES = {
    "Line": lambda x: skfem.MeshLine(x),
    "Tri": lambda x: skfem.MeshTri.init_tensor(x, x),
    "Quad": lambda x: skfem.MeshQuad.init_tensor(x, x),
    "Tet": lambda x: skfem.MeshTet.init_tensor(x, x, x),
    "Hex": lambda x: skfem.MeshHex.init_tensor(x, x, x),
}


def unit_basis(element, n):
    """`element`, such as "TriP1", on the unit cube with `n` cells a side."""
    mesh = next(make for name, make in MESHES.items() if element.startswith(name))
    return skfem.Basis(mesh(np.linspace(0, 1, n + 1)), getattr(skfem, f"Element{element}")())


def unstructured_square(n, seed=0):
    rng = np.random.default_rng(seed)
    points = grid(np.linspace(0, 1, n + 1))
    inside = (points > 0) & (points < 1)
    points = rng.permutation(points + inside * rng.uniform(-0.3, 0.3, points.shape) / n, axis=1)
    triangles = Delaunay(points.T).simplices.T
    return skfem.MeshTri(np.ascontiguousarray(points), np.ascontiguousarray(triangles))


def grid(x):
    return np.reshape(np.meshgrid(x, x, indexing="ij"), (2, -1))


def value(tensor):
    return tensor.eval(mode=PYTHON)


def draw(variable):
    with pytensor.config.change_flags(cxx=""):  # or a distribution's inner graph is compiled as C
        return pm.draw(variable, random_seed=0, mode=PYTHON)


def function(inputs, outputs):
    return pytensor.function(inputs, outputs, mode=PYTHON, on_unused_input="ignore")


def slope(sizes, errors):
    return np.polyfit(np.log(sizes), np.log(errors), 1)[0]


def assert_gradient(output, x, at, rtol=1e-6):
    """The gradient of a random projection of `output` agrees with central differences."""
    rng = np.random.default_rng(0)
    cost = (output * rng.normal(size=function([x], output)(at).shape)).sum()
    f = function([x], cost)
    differences = [(f(at + step) - f(at - step)) / 2e-5 for step in 1e-5 * np.eye(len(at))]
    assert np.all(np.abs(differences) > 0)
    gradient = function([x], pt.grad(cost, x))(at)
    np.testing.assert_allclose(gradient, differences, rtol, rtol * 1e-2 * np.abs(differences).max())
