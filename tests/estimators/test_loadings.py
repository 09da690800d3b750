"""`loadings` and `explained_variance(joint=True)`, against correlations and planted shares."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mvh
from tests.estimators.helpers import Normal, make_mixed


def planted(n, seed=0):
    """Two factors explain 60% of each column of a and b. The third view is noise."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(n, 2))

    def view(width):
        angles = rng.uniform(0, 2 * np.pi, width)
        return 0.6**0.5 * z @ [np.cos(angles), np.sin(angles)] + 0.4**0.5 * rng.normal(size=(n, width))

    return mvh.Views({"a": view(20), "b": view(10), "noise": rng.normal(size=(n, 10))})


def test_loadings_are_correlations_over_the_observed_rows():
    views = planted(80)
    frame = pd.DataFrame(views["b"], columns=list("jihgfedcba")).mask(np.eye(80, 10, dtype=bool)).assign(same=1.0)
    X = {"a": pd.DataFrame(views["a"]), "b": frame}
    model = Normal(3).fit(X)
    features = model.transform(X)
    expected = features.apply(lambda feature: frame.drop(columns="same").corrwith(feature))
    for found in model.loadings("b"), model.loadings("b", X=X):
        assert list(found.index) == list(frame) and list(found) == list(features)
        np.testing.assert_allclose(found.drop("same"), expected, atol=1e-5)
        assert not found.loc["same"].any()
    with pytest.raises(ValueError, match="lacks the view 'b'"):
        model.loadings("b", X={"a": X["a"]})
    with pytest.raises(NotImplementedError, match="latent features"):
        mvh.zoo.MeanBaseline().fit(X).loadings("a")


def test_a_column_of_classes_has_a_row_for_each():
    frame = pd.DataFrame({"x": np.arange(30.0) % 3 + 0.5, "kind": list("abc") * 10, "y": np.sin(np.arange(30))})
    model = Normal().fit({"t": frame})
    found = model.loadings("t")
    assert list(found.index) == ["x", "kind=a", "kind=b", "kind=c", "y"]
    assert found.iloc[2, 0] == pytest.approx(model.transform({"t": frame}).iloc[:, 0].corr(frame.kind == "b"), abs=1e-5)


def test_files_and_pickles_hold_the_loadings_and_no_rows(tmp_path):
    views = planted(1000)
    stored = pickle.dumps(Normal().fit(views))
    assert len(stored) < views["a"].nbytes / 2
    model = Normal().fit(views)
    model.save(tmp_path / "m.mvh")
    for copy in pickle.loads(stored), mvh.load(tmp_path / "m.mvh", energy=Normal):
        pd.testing.assert_frame_equal(copy.loadings("a"), model.loadings("a"))
    del copy._loadings_
    with pytest.raises(ValueError, match="X=views"):
        copy.loadings("a")


@pytest.mark.parametrize("n_features", [2, 10, 40])
def test_the_joint_share_is_the_planted_one_however_many_features_there_are(n_features):
    views = planted(900)
    shares = Normal(n_features).fit(views[:600]).explained_variance(views[600:], joint=True)
    np.testing.assert_allclose(shares[["a", "b", "noise"]], [0.6, 0.6, 0], atol=0.06)


def test_more_features_than_rows_explain_no_noise():
    views = planted(620)
    shares = Normal(40).fit(views[:600]).explained_variance(views[600:], joint=True)
    assert shares["noise"] < 0.15 and 0.2 < shares["a"] < 0.75


def test_missing_values_leave_the_joint_share():
    views = planted(900)
    holed = {name: np.where(np.random.default_rng(1).random(x.shape) < 0.2, np.nan, x) for name, x in views.items()}
    del holed["b"]
    shares = Normal(4).fit(views).explained_variance(holed, joint=True)
    assert list(shares.index) == ["a", "noise"]
    np.testing.assert_allclose(shares, [0.6, 0], atol=0.06)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(3, 60), st.integers(0, 99))
def test_the_joint_share_is_a_share_in_any_order_of_rows(n, seed):
    views = mvh.Views(make_mixed())
    model = Normal(3).fit(views)
    order = np.random.default_rng(seed).permutation(n)
    shares = model.explained_variance(views[:n], joint=True)
    assert shares.between(0, 1).all()
    np.testing.assert_allclose(model.explained_variance(views[order], joint=True), shares, atol=1e-5)
