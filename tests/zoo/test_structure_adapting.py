import numpy as np
import pandas as pd
import pytest
from scipy import special

import mvh
from mvh import zoo

TOUCHES = pd.DataFrame([[1, 1, 1], [1, 1, 0], [0, 1, 1], [1, 0, 0], [0, 0, 1]], columns=list("abc")) > 0


def planted(seed=0, n=200):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(n, len(TOUCHES)))
    loadings = {
        name: rng.normal(size=(len(TOUCHES), width))
        * (rng.random((len(TOUCHES), width)) < 0.5)
        * TOUCHES[[name]].values
        for name, width in zip("abc", (120, 40, 24), strict=True)
    }
    views = {name: factors @ w + 0.5 * rng.normal(size=(n, w.shape[1])) for name, w in loadings.items()}
    return views, factors, loadings


def partners(features, factors):
    r = np.corrcoef(factors.T, features.T)[: factors.shape[1], factors.shape[1] :]
    return np.abs(r).argmax(axis=1), np.abs(r).max(axis=1)


@pytest.fixture(scope="module")
def fitted():
    return zoo.StructureAdaptingHarmonium(random_state=0).fit(planted()[0])


def test_it_finds_the_factors_their_views_and_their_columns(fitted):
    views, factors, loadings = planted()
    order, r = partners(fitted.transform(views), factors)
    assert list(fitted.structure_.index) == [f"factor_{i}" for i in range(5)] and r.min() > 0.95
    np.testing.assert_array_equal(fitted.structure_.iloc[order], TOUCHES)
    found = fitted.loadings("a").to_numpy().T[order]
    assert np.mean(found[loadings["a"] == 0] == 0) > 0.95 and np.all(found[np.abs(loadings["a"]) > 0.4] != 0)
    shares = fitted.explained_variance(views)
    assert shares.sum().max() < 1.1 and np.all(np.diff(shares.sum(axis=1)) < 0.03)


def test_the_layout_of_the_tables_changes_neither_order_nor_signs(fitted):
    views = planted()[0]
    moved = {name: 100 * views[name][::-1, ::-1] + 7 for name in "cab"}
    features = zoo.StructureAdaptingHarmonium(random_state=1).fit_transform(moved)
    np.testing.assert_allclose(features[::-1], fitted.transform(views), atol=0.02)


def test_unrelated_views_share_no_factor_and_noise_has_none():
    rng = np.random.default_rng(0)
    model = zoo.StructureAdaptingHarmonium().fit({name: rng.permutation(x) for name, x in planted()[0].items()})
    assert (model.structure_.sum(axis=1) == 1).all()
    with pytest.warns(mvh.FitWarning, match="No factor explains 3% of a view"):
        model.fit({"a": rng.normal(size=(100, 30)), "b": rng.normal(size=(100, 10))})
    assert not model.structure_.to_numpy().any()


def test_counts_flags_gaps_and_a_batch_together():
    views, factors, loadings = planted(n=300)
    rng = np.random.default_rng(1)
    batch = np.arange(300) < 100
    rates = np.exp(
        1.5 + 0.5 * factors @ loadings["a"] + rng.normal(size=(300, 1)) + batch[:, None] * rng.normal(size=120)
    )
    views["a"] = rng.negative_binomial(5, 5 / (5 + rates))
    views["b"] = 1.0 * (rng.random((300, 40)) < special.expit(2 * factors @ loadings["b"]))
    views["c"] = np.where(rng.random((300, 24)) < 0.2, np.nan, views["c"] + 3 * batch[:, None])
    views["b"][::7] = np.nan
    views["batch"] = np.where(batch, "one", "two")
    model = zoo.StructureAdaptingHarmonium(families={"a": "negative_binomial"}, covariates=["batch"]).fit(views)
    features = model.transform(views)
    order, r = partners(features, factors)
    assert features.shape[1] == 5 and r.min() > 0.85
    np.testing.assert_array_equal(model.structure_.iloc[order], TOUCHES)
    assert np.abs(np.corrcoef(batch, features.T)[0, 1:]).max() < 0.1


def test_classes_that_a_factor_separates_cleanly_are_switched_on():
    views, factors, _ = planted()
    kind = np.array(["low", "middle", "high"])[np.digitize(factors[:, 0], [-0.5, 0.5])]
    model = zoo.StructureAdaptingHarmonium(target="kind").fit({n: x[:140] for n, x in views.items()}, kind[:140])
    assert np.mean(model.predict({n: x[140:] for n, x in views.items()}) == kind[140:]) > 0.7


class Declared(mvh.Energy):
    def __init__(self, views, *, rngs):
        self.visible, self.hidden = views, {"z": mvh.Gaussian(8)}
        self.term = zoo.terms.SwitchedFactors(views, self.hidden, shared="z", rngs=rngs)

    def energy(self, s):
        return self.term(s)

    def penalty(self):
        return self.term.penalty()


def test_a_users_energy_gets_the_same_factors_and_steps_keep_the_switches(fitted):
    views = planted()[0]
    model = mvh.EnergyModel(Declared, random_state=0).fit(views)
    features = model.transform(views)
    np.testing.assert_allclose(features[:, :5], fitted.transform(views), atol=0.05)
    assert not features[:, 5:].any()
    before = np.asarray(model.energy_.term.shared_loadings("a"))
    after = model.set_params(warm_start=True, epochs=3).fit(views).energy_.term.shared_loadings("a")
    assert np.array_equal(before == 0, after == 0) and not np.array_equal(before, after)


@pytest.mark.parametrize(("arguments", "words"), [({"n_factors": 0}, "n_factors"), ({"min_share": 2}, "min_share")])
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        zoo.StructureAdaptingHarmonium(**arguments).fit(planted()[0])
