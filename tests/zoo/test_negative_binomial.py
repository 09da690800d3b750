"""Raw counts: continuous factors, a size for each row, a dispersion for each column, and batches."""

import numpy as np
import pytest
from flax import nnx
from sklearn.linear_model import LinearRegression

import mvh
from mvh import zoo

COUNTS = dict.fromkeys(("rna", "adt"), "negative_binomial")
CONCENTRATIONS = np.geomspace(1, 12, 40)


def cells(n=500, seed=0):
    """Two assays with three factors in common, very unequal depths, and a sorted batch that changes each gene."""
    rng = np.random.default_rng(seed)
    factors, depth, batch = rng.normal(size=(n, 3)), rng.normal(size=(n, 1)), np.arange(n) >= 0.7 * n
    views, rates = {"batch": np.where(batch, "late", "early")}, {}
    for name, concentration in (("rna", CONCENTRATIONS), ("adt", np.full(12, 8.0))):
        loadings, effects, biases = np.split(rng.normal(0, 0.5, (5, len(concentration))), [3, 4])
        rates[name] = np.exp(2 + biases + factors @ loadings + batch[:, None] * 2 * effects + 0.8 * depth)
        views[name] = rng.negative_binomial(concentration, concentration / (concentration + rates[name]))
    return views, factors, depth, rates


def explained(x, y):
    return LinearRegression().fit(x, y).score(x, y)


@pytest.fixture(scope="module")
def fitted():
    views, *_ = cells()
    train = {name: x[::2] for name, x in views.items()}
    return zoo.MultiViewHarmonium(4, 1, families=COUNTS, covariates=["batch"], random_state=0).fit(train)


def test_the_features_are_the_factors_and_neither_depth_nor_batch(fitted):
    views, factors, depth, _ = cells()
    features = fitted.transform(views)[1::2]
    assert [name for name in fitted.get_feature_names_out() if name.startswith("size")] == []
    assert explained(features, factors[1::2]) > 0.9
    assert explained(features, depth[1::2]) < 0.1
    assert explained(features, views["batch"][1::2] == "late") < 0.1


def test_each_column_gets_its_own_dispersion(fitted):
    errors = np.log(fitted.energy_.factors.own["rna"].learned / CONCENTRATIONS)
    assert np.sqrt(np.mean(errors**2)) < 0.3  # With 250 rows, a concentration is known to about a fifth.


def test_one_assay_is_predicted_from_the_other_with_honest_intervals(fitted, tmp_path):
    views, _, _, rates = cells()
    given = {name: views[name][1::2] for name in ("rna", "batch")}
    mean, std = fitted.predict(given, "adt", return_std=True)
    assert np.sqrt(np.mean(np.log(mean / rates["adt"][1::2]) ** 2)) < 0.25  # The log rates vary by about 1.3.
    assert 0.86 < np.mean(np.abs(views["adt"][1::2] - mean) <= 1.645 * std) < 0.94
    fitted.save(tmp_path / "counts.mvh")
    np.testing.assert_allclose(mvh.load(tmp_path / "counts.mvh").predict(given, "adt"), mean, rtol=1e-5)


class Declared(mvh.Energy):
    def __init__(self, views, *, rngs):
        self.visible, self.hidden = views, {"z": mvh.Gaussian(4), "depth": mvh.Gaussian(2)}
        self.term = mvh.extend.LinearFactors(views, self.hidden, shared="z", size="depth", rngs=rngs)

    def energy(self, s):
        return self.term(s)


def test_a_users_energy_gets_the_same_estimate_and_can_take_steps_from_it():
    views, factors, *_ = cells(200)
    views = {name: views[name][:140] for name in COUNTS}
    model = mvh.EnergyModel(Declared, families=COUNTS, random_state=0).fit(views)
    assert explained(model.transform(views)[:, :4], factors[:140]) > 0.9
    before = model.score_samples(views).mean()
    loadings = nnx.clone(model.energy_).term.to_shared["rna"][...]
    model.set_params(warm_start=True, epochs=30, inference="mean_field").fit(views)
    assert not np.array_equal(loadings, model.energy_.term.to_shared["rna"][...])
    assert model.score_samples(views).mean() > before - 0.05
