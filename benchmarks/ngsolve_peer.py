"""Log-density and gradient of three PDE models, against NGSolve on one thread.

    python -m benchmarks.ngsolve_peer [WORD ...]    # the cases whose names hold any of the words

Both sides have the same linear triangles, 64 log-coefficients and 169 sensors, and must agree.
NGSolve keeps its symbolic factorisation, and takes one forward and one adjoint solve.
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import ngsolve as ng
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import skfem
from netgen import meshing

import pymc_probnum as pmp
from benchmarks.fem import block
from benchmarks.processes import peak_megabytes
from benchmarks.timing import duration, print_table, race, ratio

SIGMA, SOURCE, CUBIC, LAME = 0.05, 10, 30, 1.5
KINDS = "Diffusion", "PDE, diffusion", "PDE, elasticity", "PDE, cubic reaction"
CASES = {
    f"{kind}, {size:,}": (kind, size) for kind, size in product(KINDS, (1000, 16_000, 260_000))
}


def forward(kind, mesh, a, points):
    scalar = skfem.Basis(mesh, skfem.ElementTriP1())
    if kind == "Diffusion":
        return pmp.Diffusion(scalar, coefficient=a, source=SOURCE, points=points)
    if "elasticity" in kind:

        def stress(p):
            shear = p.grad + p.grad.transpose(1, 0, 2)
            return p.value(a) * (shear + LAME * pt.trace(p.grad) * np.eye(2)[:, :, None])

        basis = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTriP1()))
        return pmp.PDE(basis, flux=stress, source=[0, SOURCE], points=points)
    source = (lambda p: SOURCE - CUBIC * p.u**3) if "cubic" in kind else SOURCE
    return pmp.PDE(scalar, flux=lambda p: p.value(a) * p.grad, source=source, points=points)


class Peer:
    """With all that the parameters do not change prepared."""

    def __init__(self, kind, mesh, blocks, points):
        ng.SetNumThreads(1)
        self.blocks, self.is_linear, m = blocks, "cubic" not in kind, 1 + ("elasticity" in kind)
        self.probes = skfem.Basis(mesh, skfem.ElementTriP1()).probes(points).tocsr()
        own = meshing.Mesh(dim=2)
        own.AddPoints(np.c_[mesh.p.T, np.zeros(mesh.nvertices)])
        for dim, cells in (2, mesh.t), (1, mesh.facets[:, mesh.boundary_facets()]):
            own.AddElements(dim, own.AddRegion("all", dim), np.array(cells.T, order="C"), 0)
        own = ng.Mesh(own)
        space, cells = ng.H1(own, order=1, dim=m, dirichlet="all"), ng.L2(own, order=0)
        self.a, self.u, self.adjoint = map(ng.GridFunction, (cells, space, space))
        u, v = space.TnT()

        def energy(u, v):
            if m == 1:
                return ng.grad(u) * ng.grad(v)
            strains = [ng.Sym(ng.Grad(w)) for w in (u, v)]
            return 2 * ng.InnerProduct(*strains) + LAME * ng.Trace(strains[0]) * ng.Trace(
                strains[1]
            )

        one_point = ng.dx(intrules={ng.TRIG: ng.IntegrationRule(ng.TRIG, 0)})
        rule = skfem.Basis(mesh, skfem.ElementTriP1()).quadrature
        same = ng.IntegrationRule([tuple(x) for x in rule[0].T], list(rule[1]))
        self.form = ng.BilinearForm(space, symmetric=True, symmetric_storage=True)
        if self.is_linear:
            self.form += (self.a * energy(u, v)).Compile() * one_point
        else:
            integrand = self.a * energy(u, v) + CUBIC * u * u * u * v
            self.form += integrand.Compile() * ng.dx(intrules={ng.TRIG: same})
        self.load = ng.LinearForm(SOURCE * (v if m == 1 else v[1]) * ng.dx).Assemble().vec
        by_cell = energy(self.u, self.adjoint) * cells.TestFunction()
        self.sensitivity = ng.LinearForm(by_cell.Compile() * one_point)
        self.work, self.change = self.load.CreateVector(), self.load.CreateVector()
        self.a.vec[:] = 1
        self.assemble()
        self.inverse = self.form.mat.Inverse(space.FreeDofs(), inverse="sparsecholesky")

    def assemble(self):
        self.form.Assemble() if self.is_linear else self.form.AssembleLinearization(self.u.vec)

    def factorise(self):
        self.assemble()
        self.inverse.Update()

    def newton(self, contraction):
        """A factorisation is kept while the corrections shrink by this factor."""
        self.u.vec[:], last, is_stale = 0, np.inf, True
        while True:
            if is_stale:
                self.factorise()
            self.form.Apply(self.u.vec, self.work)
            self.work.data -= self.load
            self.change.data = self.inverse * self.work
            self.u.vec.data -= self.change
            size = self.change.Norm() / self.u.vec.Norm()
            if size**2 / min(last, 1) < 1e-10:
                break
            is_stale, last = size > contraction * min(last, 1), size
        if contraction:
            self.factorise()

    def __call__(self, theta, contraction=0):
        a = self.a.vec.FV().NumPy()
        a[:] = np.exp(theta)[self.blocks]
        if self.is_linear:
            self.factorise()
            self.u.vec.data = self.inverse * self.load
        else:
            self.newton(contraction)
        outputs = self.probes @ self.u.vec.FV().NumPy().reshape(self.probes.shape[1], -1)
        self.work.FV().NumPy()[:] = (self.probes.T @ outputs).ravel() / SIGMA**2
        self.adjoint.vec.data = self.inverse * self.work
        by_cell = self.sensitivity.Assemble().vec.FV().NumPy()
        return np.sum(outputs**2), np.bincount(self.blocks, a * by_cell) - theta


def row(name):
    kind, size = CASES[name]
    n = round((size / (1 + ("elasticity" in kind))) ** 0.5)
    mesh, rng = skfem.MeshTri.init_tensor(*[np.linspace(0, 1, n)] * 2), np.random.default_rng(0)
    blocks = block(mesh.p[:, mesh.t].mean(axis=1))
    points, theta = rng.uniform(size=(2, 169)), rng.normal(size=64)
    start = time.perf_counter()
    with pm.Model() as model:
        a = pt.exp(pm.Normal("theta", shape=64))[blocks]
        solution = forward(kind, mesh, a, points).solve()
        pm.Normal("y", solution, SIGMA, observed=np.zeros(solution.type.shape))
    gradient = model.compile_fn([model.logp(), model.dlogp()], point_fn=False)
    found, first, peak = gradient(theta)[1], time.perf_counter() - start, peak_megabytes() / 1024

    peer = Peer(kind, mesh, blocks, points)
    calls = {c: partial(peer, theta, c) for c in ((0,) if peer.is_linear else (0, 0.1))}
    for call in calls.values():
        np.testing.assert_allclose(call()[1], found, atol=1e-5 * abs(found).max())
    times = race({**calls, "ours": partial(gradient, theta)}, rounds=1 if size > 1e5 else 5)
    ours, theirs = times.pop("ours"), min(times.values())
    return (
        name,
        *map(duration, (ours, theirs)),
        ratio(theirs / ours),
        duration(first),
        f"{peak:.2f} GB",
    )


if __name__ == "__main__":
    names = [name for name in CASES if any(word in name for word in sys.argv[1:] or [""])]
    header = "model, unknowns", "ours", "NGSolve", "ratio", "build and compile", "peak memory"
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        print_table(header, pool.map(row, names))
