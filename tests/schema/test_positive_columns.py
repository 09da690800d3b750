"""Log-normal columns, against SciPy; and the floor under skewed Gaussian ones."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import mvh
from mvh import zoo
from mvh.schema.floors import Floors


def amounts(n, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n, 1)) * 0.9 + 0.44 * rng.normal(size=(n, 5))
    y = {"income": 100 * np.exp(z[:, 0]), "debt": 50 * z[:, 1].clip(0), "heat": 5 + z[:, 2]}
    return {"x": pd.DataFrame(z[:, 3:]), "y": pd.DataFrame(y)}


def test_a_lognormal_column_is_the_gaussian_of_its_logarithm(tmp_path):
    views = amounts(200)
    logged = views | {"y": views["y"].assign(income=np.log(views["y"]["income"]))}
    zoo.LinearGaussian(1, 0, families={"income": "log-normal"}, random_state=0).fit(views).save(tmp_path / "m.mvh")
    model, plain = mvh.load(tmp_path / "m.mvh"), zoo.LinearGaussian(1, 0, random_state=0).fit(logged)
    assert model.families_["y"] == "gaussian+lognormal"
    given = {"x": views["x"][:4]}
    centre, spread = plain.predict(given, "income", return_std=True)
    law = stats.lognorm(spread, scale=np.exp(centre))
    np.testing.assert_allclose(model.predict(given, "income", return_std=True), [law.mean(), law.std()], rtol=1e-4)
    np.testing.assert_allclose(model.score_samples(views), plain.score_samples(logged) - logged["y"]["income"], 1e-4)
    assert stats.kstest(law.cdf(model.sample(500, given=given)["y"][..., 0]).ravel(), "uniform").pvalue > 1e-3
    with pytest.raises(ValueError, match=r"row 0, column 'income' holds 0, but the lognormal.*'ordinal'"):
        model.predict({"y": views["y"].assign(income=0.0)}, "x")
    with pytest.raises(ValueError, match="column 'debt' holds 0, but the lognormal"):
        zoo.MeanBaseline(families={"debt": "lognormal"}).fit(views)


def test_skewed_columns_are_never_negative_and_lose_no_accuracy(tmp_path):
    views, new = amounts(300), amounts(300, seed=1)
    zoo.LinearGaussian(1, 0, random_state=0).fit(views).save(tmp_path / "m.mvh")
    model, plain = mvh.load(tmp_path / "m.mvh"), zoo.LinearGaussian(1, 0, families="gaussian").fit(views)
    mean, unbounded = (m.predict({"x": new["x"]}, "y") for m in (model, plain))
    assert mean.min().min() > 0 > unbounded[["income", "debt"]].min().max()
    assert np.all(((mean - new["y"]) ** 2).mean() <= 1.0001 * ((unbounded - new["y"]) ** 2).mean())
    assert model.predict({"x": np.full((1, 2), -9.0)}, "heat") < 0  # It only happened to be positive.
    assert model.sample(1)["y"].shape == (1, 3) and model.sample(500)["y"][["income", "debt"]].min().min() >= 0

    given, n = {"x": new["x"][:8]}, 20_000
    mean, std = (part.to_numpy() for part in model.predict(given, "y", return_std=True))
    draws = model.sample(n, given=given)["y"]
    spread = plain.predict(given, "y", return_std=True)[1].to_numpy()
    assert draws[..., :2].min() >= 0 and np.all(np.abs(draws.mean(axis=0) - mean) < 4.5 * spread / np.sqrt(n))
    np.testing.assert_allclose(draws.std(axis=0), std, rtol=0.1)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.floats(0.2, 30), st.floats(0, 1))
def test_rectified_draws_keep_their_order_and_their_moments(seed, centre, low):
    floors = Floors(np.arange(1), np.array([low]), np.array([3.0]), np.array([4.0]))
    draws = np.sort(centre + np.random.default_rng(seed).standard_t(5, (300, 1)), axis=0)
    found = floors.rectified(draws)
    assert found.min() >= 0 and np.all(np.diff(found, axis=0) >= 0)
    mean, std = draws.mean(axis=0), draws.std(axis=0)
    np.testing.assert_allclose(found.mean(), floors.raised_mean(mean))
    if mean > 0.2:
        np.testing.assert_allclose(found.std(), floors.capped_std(mean, std))
    if draws.min() > low:
        np.testing.assert_allclose(found, draws)
