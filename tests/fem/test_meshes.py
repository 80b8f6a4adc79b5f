from dataclasses import replace

import numpy as np
import pytest
import skfem

import pymc_probnum as pmp
from tests.fem.helpers import slope, unit_basis, unstructured_square, value

SIDE = np.linspace(0, 1, 5)
SQUARE, QUADS = skfem.MeshTri.init_tensor(SIDE, SIDE), skfem.MeshQuad.init_tensor(SIDE, SIDE)


def moved(mesh, old, new):
    p = mesh.doflocs.copy()
    p[:, np.linalg.norm(p.T - old, axis=1).argmin()] = new
    return replace(mesh, doflocs=p)


def side_by_side(first, second):
    """Both meshes in one, with no vertex merged."""
    return type(first)(np.c_[first.p, second.p], np.c_[first.t, second.t + first.p.shape[1]])


def polar(radii, turns=1.0):
    mesh = skfem.MeshQuad.init_tensor(radii, np.linspace(0, 2 * np.pi * turns, 13))
    return replace(mesh, doflocs=mesh.p[0] * np.array([np.cos(mesh.p[1]), np.sin(mesh.p[1])]))


def merged(mesh):
    return replace(mesh, doflocs=mesh.p.round(12) + 0.0).remove_duplicate_nodes()


FINER = skfem.MeshQuad.init_tensor(SIDE + 1, np.linspace(0, 1, 9))
UNSOUND = {
    "unsorted line": (skfem.MeshLine(np.array([0, 0.6, 0.4, 1])), "folded.*sort the points"),
    "inverted triangle": (moved(SQUARE, [0.5, 0.5], [0.85, 0.55]), "folded"),
    "inverted tetrahedron": (
        moved(unit_basis("TetP1", 3).mesh, [1 / 3] * 3, [0.7, 0.75, 0.8]),
        "folded",
    ),
    "concave quadrilateral": (moved(QUADS, [0.5, 0.5], [0.7, 0.7]), "not convex"),
    "twisted quadrilaterals": (
        replace(moved(skfem.MeshQuad(), [1, 1], [1.3, 1.2]), t=np.array([[0], [1], [3], [2]])),
        "twisted",
    ),
    "tangled curve": (moved(skfem.MeshTri2.from_mesh(SQUARE), [0.125, 0], [0.125, 0.2]), "curved"),
    "repeated point": (skfem.MeshLine(np.array([0, 0.5, 0.5, 1])), "zero length"),
    "flat triangle": (moved(SQUARE, [0.5, 0.5], [0.75, 0.6]), "zero area"),
    "collapsed centre": (polar(SIDE, 0.5), "vertices coincide"),
    "NaN": (moved(SQUARE, [0.5, 0.5], [np.nan, 0.5]), "NaN"),
    "element twice": (replace(SQUARE, t=np.c_[SQUARE.t, SQUARE.t[:, 5]]), "listed twice"),
    "inclusion": (
        side_by_side(SQUARE, SQUARE.scaled([0.1, 0.1]).translated([0.3, 0.4])),
        "overlap",
    ),
    "unmerged halves": (side_by_side(SQUARE, SQUARE.translated([1, 0])), "duplicated vertices"),
    "unclosed ring": (polar(SIDE + 1), "duplicated vertices"),
    "hanging nodes": (merged(side_by_side(QUADS, FINER)), "hanging nodes"),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning:skfem")
@pytest.mark.parametrize(("mesh", "message"), UNSOUND.values(), ids=UNSOUND)
def test_an_unsound_mesh_is_refused_with_its_cause(mesh, message):
    with pytest.raises(ValueError, match=message):
        pmp.Diffusion(skfem.Basis(mesh, mesh.elem()), source=1)


@pytest.mark.parametrize(
    ("basis", "message"),
    [
        (skfem.Basis(SQUARE.oriented(), skfem.ElementTriP3()), "opposite orientations"),
        (skfem.Basis(SQUARE, skfem.ElementTriP3(), intorder=2), "Raise `intorder`"),
    ],
)
def test_an_element_that_does_not_suit_its_mesh_or_rule_is_refused(basis, message):
    with pytest.raises(ValueError, match=message):
        pmp.Heat(basis, initial=0, times=[1], method=pmp.ImplicitEuler(step=1))


@pytest.mark.parametrize("seed", range(20))
def test_a_shaken_mesh_is_refused_exactly_when_a_triangle_turns_over(seed):
    mesh, rng = unstructured_square(5, seed), np.random.default_rng(seed)
    inside = (mesh.p > 0) & (mesh.p < 1)
    shaken = replace(mesh, doflocs=mesh.p + inside * rng.normal(0, 0.03, mesh.p.shape))
    basis = skfem.Basis(shaken, skfem.ElementTriP1())
    if (shaken.orientation() == mesh.orientation()).all():
        model = pmp.Diffusion(basis, dirichlet=lambda x: x[0])
        np.testing.assert_allclose(value(model.solve()), shaken.p[0], atol=1e-10)
    else:
        with pytest.raises(ValueError, match="folded"):
            pmp.Diffusion(basis)


GRADED = np.r_[0, np.geomspace(1e-12, 1, 7)]
SOUND = {
    "oriented": SQUARE.oriented(),
    "mirrored": replace(QUADS, doflocs=QUADS.p * [[-1], [1]]),
    "graded": skfem.MeshTri.init_tensor(GRADED, SIDE),
    "thin layer": skfem.MeshLine(np.array([0, 1e-10, 0.5, 1])),
    "flat corner": moved(QUADS, [0.5, 0.5], [0.625, 0.625]),
    "tiny": QUADS.scaled([1e-9, 1e-9]),
    "map coordinates": merged(polar(100 * SIDE + 100)).translated([5e5, 5e6]),
    "unused vertices": skfem.MeshTri(np.c_[[-7, 0], SQUARE.p + 1, [np.nan, 0]], SQUARE.t + 1),
    "apart": side_by_side(SQUARE, SQUARE.translated([1.01, 0])),
    "L": skfem.MeshTri.init_lshaped().refined(),
    "ball": skfem.MeshTet.init_ball(1),
    "wedges": SQUARE * skfem.MeshLine(SIDE),
}


@pytest.mark.parametrize("mesh", SOUND.values(), ids=SOUND)
def test_an_unusual_but_sound_mesh_reproduces_a_linear_field(mesh):
    basis, used = skfem.Basis(mesh, mesh.elem()), np.unique(mesh.t)
    x = mesh.p[0, used]
    model = pmp.Diffusion(basis, dirichlet=lambda y: (y[0] - x.min()) / np.ptp(x))
    for level in range(1 if isinstance(mesh, skfem.MeshWedge1) else 2):
        field = value(model.at_level(level).solve())
        np.testing.assert_allclose(field[used], (x - x.min()) / np.ptp(x), atol=1e-9)


def test_a_named_crack_keeps_its_two_sides_apart_when_refined():
    mesh = side_by_side(SQUARE, SQUARE.translated([1, 0]))
    model = pmp.Diffusion(
        skfem.Basis(mesh, skfem.ElementTriP1()),
        dirichlet={"left": 3, "right": 5},
        neumann={lambda x: (x[0] > 0) & (x[0] < 2): 0},
    )
    for version in model, model.refined(), model.at_level(1):
        np.testing.assert_allclose(value(version.solve()), np.repeat([3, 5], 25))


def test_a_piece_that_nothing_anchors_is_refused():
    touching = merged(side_by_side(SQUARE, SQUARE.translated([1, 1])))  # at one vertex
    basis = skfem.Basis(touching, skfem.ElementTriP1())
    for terms in {"dirichlet": {"left": 0}}, {"reaction": np.repeat([1, 0], 32)}:
        with pytest.raises(ValueError, match=r"no unique solution.*element 32"):
            pmp.Diffusion(basis, source=1, neumann=0, **terms)


def test_a_side_that_is_not_flat_is_refused():
    with pytest.raises(ValueError, match="flat on the bounding box"):
        pmp.Diffusion(
            skfem.Basis(skfem.MeshTri.init_circle(2), skfem.ElementTriP1()), neumann={"left": 1}
        )


@pytest.mark.parametrize(
    ("kind", "element", "order", "levels"),
    [
        (skfem.MeshLine1DG, skfem.ElementLineP2, 3, [1, 2, 3]),
        (skfem.MeshTri1DG, skfem.ElementTriP1, 2, [2, 3]),
        (skfem.MeshTri1DG, skfem.ElementTriP2, 3, [1, 2, 3]),
        (skfem.MeshQuad1DG, skfem.ElementQuad2, 3, [1, 2, 3]),
        (skfem.MeshHex1DG, skfem.ElementHex1, 2, [1, 2]),
    ],
)
def test_a_periodic_mesh_is_refined_and_takes_every_condition(kind, element, order, levels):
    def exact(x):
        return np.sin(1 + 2 * np.pi * x[0]) * np.exp(x[1:].sum(axis=0))

    dim = element.refdom.dim()
    mesh = kind.init_tensor(SIDE, *[SIDE[::2]] * (dim - 1), periodic=[0])
    points = np.random.default_rng(0).uniform(size=(dim, 500))
    conditions = {"neumann": {"top": exact}, "robin": {"bottom": (1, 0)}} if dim > 1 else {}
    model = pmp.Diffusion(
        skfem.Basis(mesh, element()),
        reaction=dim,
        source=lambda x: (4 * np.pi**2 + 1) * exact(x),
        dirichlet=exact,
        points=points,
        **conditions,
    )

    def error(version):
        return np.linalg.norm(value(version.solve()) - exact(points))

    errors = [error(model.at_level(level)) for level in levels]
    assert slope(0.5 ** np.array(levels), errors) == pytest.approx(order, abs=0.15)
    assert error(model.refined()) < error(model) / 5
    corrected = value(model.randomised(pmp.LocalErrorNoise(centred=True)).mean)
    assert np.linalg.norm(corrected - exact(points)) < error(model) / 4
    with pytest.raises(ValueError, match="periodic"):
        model.noise_shape(pmp.RandomMesh())


@pytest.mark.parametrize("mesh", [skfem.MeshTri2.init_circle(2), skfem.MeshTet2.init_ball(2)])
def test_a_flux_through_a_curved_boundary_agrees_with_scikit_fem(mesh):
    basis = skfem.Basis(mesh, mesh.elem())
    model = pmp.Diffusion(basis, reaction=1, neumann=lambda x: np.exp(x[0]))
    expected = skfem.LinearForm(lambda v, w: np.exp(w.x[0]) * v).assemble(basis.boundary())
    np.testing.assert_allclose(value(model.equation.load())[0], expected, atol=1e-6)
