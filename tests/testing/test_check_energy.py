import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mvh
from mvh.testing import agreement, check_energy
from mvh.testing.energy import CHECKS, EnergyVariants
from mvh.testing.reference import EnergyCase
from tests.energies.helpers import lying_jvp


class Small(mvh.Energy):
    """Sound as it stands. Each fault below adds a term or a member."""

    def __init__(self, views=None, *, rngs=None):
        self.visible, self.hidden = {"x": mvh.Gaussian(1)}, {"h": mvh.Bernoulli(2)}
        self.w = nnx.Param(jnp.array([[0.5, -1.0]]))
        self.setup()

    def setup(self):
        pass

    def term(self, x, h):
        return 0

    def energy(self, s):
        return 0.5 * s["x"] @ s["x"] - s["x"] @ self.w[...] @ s["h"] + self.term(s["x"], s["h"])


def sets(**attributes):
    return lambda self, *_: [setattr(self, name, make(self)) for name, make in attributes.items()]


def assigns(make):
    return lambda self, *_: self.w.__setitem__(..., make(self.w[...]))


class Lopsided(mvh.Bernoulli):
    def mean(self, natural):
        return 0.9 * super().mean(natural)


NOISE, COUNTER = np.random.default_rng(0), itertools.count()
FAULTS = {
    "a vector": ("declaration", {"term": lambda self, x, h: h}),
    "a parameter held twice": ("declaration", {"setup": sets(tied=lambda self: self.w)}),
    "a faulty family": ("families", {"setup": sets(hidden=lambda self: {"h": Lopsided(2)})}),
    "NumPy's random numbers": ("purity", {"term": lambda self, x, h: NOISE.normal(size=2) @ h}),
    "a global counter": ("purity", {"term": lambda self, x, h: next(COUNTER) * x[0]}),
    "a spare block": ("blocks_used", {"setup": sets(hidden=lambda self: self.hidden | {"g": mvh.Bernoulli(1)})}),
    "no coupling": ("blocks_used", {"energy": lambda self, s: s["x"] @ s["x"] + self.w[0] @ s["h"]}),
    "a spare parameter": ("parameters_used", {"setup": sets(bias=lambda self: nnx.Param(jnp.zeros(2)))}),
    "a spare layer": ("parameters_used", {"setup": sets(own=lambda self: nnx.Dict(h=mvh.Unary(mvh.Bernoulli(2))))}),
    "a constraint that gives NaN": ("constrain", {"constrain": assigns(jnp.sqrt)}),
    "a constraint that loses the Param": ("constrain", {"constrain": sets(w=lambda self: nnx.Variable(self.w[...]))}),
    "a logarithm of a negative": ("finite_values", {"term": lambda self, x, h: jnp.log(x[0])}),
    "no curvature at one state": ("normaliser", {"term": lambda self, x, h: -0.5 * h[0] * x @ x}),
    "a slow divergence": ("normaliser", {"term": lambda self, x, h: 1e-4 * x[0] ** 3}),
    "a norm at zero": ("finite_gradients", {"term": lambda self, x, h: jnp.linalg.norm(self.w[...] * h)}),
    "a start that gives infinity": ("initialize", {"initialize": assigns(lambda w: w / 0)}),
    "a wrong derivative": ("true_gradients", {"term": lambda self, x, h: lying_jvp(self.w[0]) @ h}),
}


@pytest.mark.parametrize(("check", "members"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(check, members):
    with pytest.raises(AssertionError, match=rf"^Faulty fails the check '{check}': (?!it raised)"):
        check_energy(type("Faulty", (Small,), members)())


@pytest.fixture(scope="module")
def case():
    return EnergyCase(Small(), 0)


@pytest.mark.parametrize("check", ["conditionals", "free_energy", "log_partition", "sampler"])
def test_a_wrong_derivation_is_caught(check, case):
    """The engine is given other parameters than the energy that it is compared with."""
    misled, truth = case.with_parameters(case.energy), case.perturbed(4.0)
    misled._evaluate = truth._evaluate
    getattr(agreement, check)(truth)
    with pytest.raises(Exception, match="but the energy itself gives"):
        getattr(agreement, check)(misled)


class Codes(mvh.Energy):
    """It asks for a view by name, forbids some states, has no closed form for its codes, and has both hooks."""

    def __init__(self, views, *, rngs):
        self.visible, self.hidden = views, {"codes": mvh.Gaussian(1)}
        self.decode = nnx.Linear(1, views["pixels"].size, rngs=rngs)

    def energy(self, s):
        wall = jnp.where(s["codes"][0] > 3, jnp.inf, 0)
        return 0.5 * jnp.sum((s["pixels"] - self.decode(s["codes"])) ** 2) + jnp.abs(s["codes"]).sum() + wall

    def initialize(self, data):
        self.decode.bias[...] = data["pixels"].mean(axis=0)

    def constrain(self):
        self.decode.kernel[...] = jnp.clip(self.decode.kernel[...], -0.5, 0.5)


class Binary(mvh.Energy):
    """A class for 0/1 views alone, and too large to enumerate."""

    def __init__(self, views, *, rngs):
        self.visible, self.hidden = views, {"h": mvh.Bernoulli(100)}
        self.w = nnx.Dict({name: mvh.Coupling(f, self.hidden["h"], rngs=rngs) for name, f in views.items()})

    def energy(self, s):
        return sum(self.w[name](s[name], s["h"]) for name in self.visible)


@pytest.mark.parametrize(
    ("cls", "views", "untried"),
    [
        (Codes, {"pixels": mvh.Gaussian(2)}, {"update_groups", "free_energy", "log_partition"}),
        (Binary, {"x": mvh.Bernoulli(3), "y": mvh.Bernoulli(3)}, {"initialize", "log_partition"}),
    ],
)
def test_a_sound_class_is_given_views_that_suit_it(cls, views, untried):
    variants = EnergyVariants(cls, 0)
    assert set(CHECKS) - set(CHECKS.run(variants, "It")) == untried
    assert variants.energy.visible == views


def test_an_instance_is_left_as_it_was():
    energy = type("Clipped", (Small,), {"constrain": assigns(jnp.abs), "initialize": assigns(jnp.tanh)})()
    before = jax.device_get(jax.tree.leaves(energy))
    assert check_energy(energy) is None
    np.testing.assert_array_equal(jax.tree.leaves(energy), before)


def test_what_cannot_be_built_says_so():
    with pytest.raises(AssertionError, match=r"'declaration'.*missing 1 required.*pass an instance"):
        check_energy(type("Needy", (Small,), {"__init__": lambda self, views, size, *, rngs: None}))
    with pytest.raises(TypeError, match=r"subclass of mvh\.Energy"):
        check_energy(mvh.zoo.RBM())
