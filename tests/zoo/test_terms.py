"""The public terms give any energy the default harmonium's estimate, whatever its blocks' names and sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats

import mvh
from mvh import zoo
from mvh.estimators.saving import named_arrays
from mvh.extend import Encoded
from mvh.training.initializers import initializer_of
from mvh.zoo.factor_mixture.pruning import copy_padded
from mvh.zoo.terms import FactorMixture, GaussianCoupling

FAMILIES = {"a": mvh.Gaussian(3), "b": mvh.Gaussian(3)}


def two_views(curved, rows=120):
    rng = np.random.default_rng(0)
    t = rng.uniform(-2, 2, (rows, 1))
    signals = {"a": t, "b": np.tanh(6 * t) + 0.1 * t if curved else t}
    return {name: (x * [1, -1, 0.5] + 0.2 * rng.normal(size=(rows, 3))).astype("f") for name, x in signals.items()}


class Mine(mvh.Energy):
    def __init__(self, views, *, rngs, n=9, components=250, **options):
        own = {name: f"{name}_only" for name in FAMILIES}
        self.visible = views
        self.hidden = {"k": mvh.Categorical(1, classes=components), "z": mvh.Gaussian(n)}
        self.hidden |= {block: mvh.Gaussian(n) for block in own.values()}
        self.term = FactorMixture(views, self.hidden, shared="z", private=own, indicator="k", rngs=rngs, **options)

    def energy(self, s):
        return self.term(s)


class Linear(mvh.Energy):
    def __init__(self, views, *, rngs):
        self.visible, self.hidden = views, {"z": mvh.Gaussian(2)}
        self.term = GaussianCoupling(views, self.hidden, shared="z", rngs=rngs)

    def energy(self, s):
        return self.term(s)


def log_density(term, x):
    """That of the directed model, at rows of the Gaussian views side by side, for each component."""
    views = [term.loadings[name] for name in FAMILIES]
    offset, scale, bias = (np.concatenate([getattr(v, key)[...] for v in views]) for key in ("offset", "scale", "bias"))
    shared = np.vstack([view.shared[...] for view in views]).astype(float)
    loadings = np.hstack([shared, linalg.block_diag(*(view.private[...] for view in views))])
    noise = stats.multivariate_normal(cov=loadings @ loadings.T + np.diag(np.concatenate([v.noise() for v in views])))
    centres, logits = (term.centres[...], term.logits[...]) if term.n_prototypes else (0 * shared[:1], np.zeros(1))
    residuals = ((x - offset) / scale - bias)[:, None] - np.asarray(centres) @ shared.T
    return noise.logpdf(residuals).reshape(len(x), -1) + special.log_softmax(np.asarray(logits)) - np.log(scale).sum()


@pytest.mark.parametrize("curved", [False, True])
def test_generous_sizes_give_the_default_model(curved):
    views = two_views(curved)
    default, mine = zoo.MultiViewHarmonium(random_state=0).fit(views), mvh.EnergyModel(Mine, random_state=0).fit(views)
    assert bool(default.options_["n_prototypes"]) == curved and mine.history_["step"].tolist() == [0]
    x = np.hstack([(view - view.mean(0)) / view.std(0) for view in views.values()])
    densities = [special.logsumexp(log_density(t, x), axis=1) for t in (mine.energy_.term, default.energy_.factors)]
    assert_allclose(*densities, atol=0.05)
    if curved:
        answers = [model.predict({"a": views["a"]}, "b", return_std=True) for model in (mine, default)]
        assert_allclose(*answers, atol=5e-3)


def test_sizes_that_are_too_small_are_all_used(tmp_path):
    model = mvh.EnergyModel(Mine, options={"n": 1, "components": 8}, random_state=0).fit(two_views(curved=True))
    assert len(np.unique(model.energy_.term.centres[...].round(3))) == 8
    model.save(tmp_path / "model.mvh")
    loaded = mvh.load(tmp_path / "model.mvh", energy=Mine)
    jax.tree.map(assert_array_equal, named_arrays(loaded.energy_), named_arrays(model.energy_))


def test_padding_keeps_the_joint_distribution_of_views_counts_and_label():
    views, rng = FAMILIES | {"n": mvh.Poisson(2), "y": mvh.Bernoulli(1)}, np.random.default_rng(0)
    small, large = (Mine(views, rngs=nnx.Rngs(0), n=n, components=k, label="y").term for n, k in ((1, 3), (2, 7)))
    nnx.update(small, jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), nnx.state(small, nnx.Param)))
    copy_padded(small, large)
    x, counts = rng.normal(size=(5, 6)), rng.poisson(2, (5, 1, 2))

    def joint(term):
        rates = np.exp(term.rates["n"].usual[...] + term.rates["n"].departures[...])
        rest = stats.poisson(rates).logpmf(counts).sum(axis=2) + special.log_softmax(term.odds[...], axis=1)[:, 1]
        return special.logsumexp(log_density(term, x) + rest, axis=1)

    assert_allclose(joint(large), joint(small), atol=1e-4)


class Shrunk(zoo.MultiViewHarmonium.Energy):
    def initialize(self, data):
        super().initialize(data)
        self.factors.loadings["a"].shared[...] *= 0.5


class Subclassed(zoo.MultiViewHarmonium):
    Energy = Shrunk


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (zoo.MultiViewHarmonium(4, 1), {}),
        (zoo.MultiViewHarmonium(2, 1, hidden_family="gaussian"), {"epochs": 2}),
        (Subclassed(2, 1, hidden_family="gaussian"), {"epochs": 0}),
    ],
    ids=["estimated", "with steps", "with its own initialize"],
)
def test_an_energy_is_trained_as_in_its_zoo_class(model, settings):
    views = two_views(curved=model.hidden_family is None)
    model.set_params(random_state=0, **settings).fit(views)
    plain = mvh.EnergyModel(model.Energy, options=model.options_, random_state=0, **settings).fit(views)
    jax.tree.map(assert_array_equal, named_arrays(plain.energy_), named_arrays(model.energy_))
    jax.tree.map(assert_array_equal, plain.history_, model.history_)


@pytest.mark.parametrize(
    ("energy", "quality"),
    [
        (lambda self, s: self.term(s), "fitted"),
        (lambda self, s: self.term(s | {"a": jnp.tanh(s["a"])}), "random"),
        (lambda self, s: self.term(s | {"z": 2 * s["z"]}), "random"),
        (lambda self, s: self.term(s | {"a": s["b"], "b": s["a"]}), "warm"),
        (lambda self, s: 2 * self.term(s), "warm"),
        (lambda self, s: self.term(s) + jnp.sum(s["z"] ** 2), "warm"),
    ],
    ids=["alone", "transformed view", "transformed factors", "swapped views", "scaled", "beside a fixed term"],
)
def test_only_the_term_alone_on_the_blocks_themselves_is_fitted(energy, quality):
    variant = type("Variant", (Linear,), {"energy": energy})(FAMILIES, rngs=nnx.Rngs(0))
    assert initializer_of(variant, Encoded(two_views(curved=False, rows=40))).quality == quality


def test_beside_other_terms_the_estimate_is_a_warm_start():
    class Extended(Linear):
        def __init__(self, views, *, rngs):
            super().__init__(views, rngs=rngs)
            self.hidden = {"z": self.hidden["z"], "h": mvh.Bernoulli(2)}
            self.link = mvh.Coupling(views["a"], self.hidden["h"], rngs=rngs)

        def energy(self, s):
            return self.term(s) + self.link(s["a"], s["h"])

    data, energy = Encoded(two_views(curved=False)), Extended(FAMILIES, rngs=nnx.Rngs(0))
    initializer = initializer_of(energy, data)
    initializer(energy, data)
    a, b = (np.asarray(energy.term.loadings[name].shared[...]) for name in FAMILIES)
    assert initializer.quality == "warm"
    assert_allclose(a @ b.T, np.corrcoef(data["a"].T, data["b"].T)[:3, 3:], atol=0.15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shared": "c"}, "shared must be the name of one of the hidden blocks"),
        ({"shared": "h"}, "'h' is Bernoulli.*mvh.Coupling"),
        ({"indicator": "z"}, r"mvh.Categorical\(1, classes=n\)"),
        ({"private": {"c": "u"}}, "private must map some of the views"),
        ({"private": {"a": "z"}}, "'z' is named twice"),
        ({"private": {"n": "u"}}, "view 'n'.*no private units"),
        ({"indicator": None}, "view 'n'.*need a mixture indicator"),
        ({"label": "y"}, "at least 3"),
    ],
)
def test_a_block_must_suit_its_role(arguments, message):
    views = FAMILIES | {"n": mvh.Poisson(2), "y": mvh.Categorical(1, classes=3)}
    hidden = {"z": mvh.Gaussian(2), "u": mvh.Gaussian(1), "h": mvh.Bernoulli(2), "k": mvh.Categorical(1, classes=2)}
    with pytest.raises(ValueError, match=message):
        FactorMixture(views, hidden, **{"shared": "z", "indicator": "k"} | arguments, rngs=nnx.Rngs(0))
