"""A view as the target of the default harmonium and of the RDBN, against the distributions that generated the data."""

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import mvh
from mvh import zoo

NAMES = np.array(["ant", "bee", "cat"], object)
SHARES = np.array([0.6, 0.35, 0.05])
MEANS = np.array([[0, 0, 0, 0, 0, 0], [1.5, 0, 0, 1.5, 0, 0], [0, 3, 0, 0, 3, 0]], float)
# A factor that both views share is far stronger than the classes, and has nothing to do with them.
COVARIANCE = np.eye(6) + 9 * np.outer(*[[0.3, 0, 1, 0, 0.3, 1]] * 2)


def draw(n, seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, n, p=SHARES)
    x = MEANS[labels] + rng.multivariate_normal(np.zeros(6), COVARIANCE, n, method="cholesky")
    return {"a": x[:, :3], "b": x[:, 3:]}, NAMES[labels]


def bayes(x):
    """The true probabilities, given the first columns."""
    fields = np.linalg.solve(COVARIANCE[: x.shape[1], : x.shape[1]], MEANS[:, : x.shape[1]].T)
    return softmax(np.log(SHARES) + x @ fields - 0.5 * np.sum(fields.T * MEANS[:, : x.shape[1]], axis=1), axis=1)


@pytest.fixture(scope="module")
def model():
    """A shared unit for the common factor and two for the classes. A third of the labels are missing."""
    views, labels = draw(600, 0)
    labels[::3] = None
    return zoo.MultiViewHarmonium(3, {"a": 2, "b": 2}, target="kind", random_state=0).fit(views, labels)


def test_probabilities_are_near_the_true_ones_with_or_without_a_view(model):
    views, labels = draw(250, 1)
    assert_array_equal(model.classes_, NAMES)
    for given in views, {"a": views["a"]}:
        probabilities = model.predict_proba(given)
        assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
        assert np.abs(probabilities - bayes(np.hstack(list(given.values())))).mean() < 0.04
    assert np.mean(model.predict(views)[labels == "cat"] == "cat") > 0.7


def test_probabilities_samples_and_likelihood_are_one_distribution(model):
    views = {name: np.repeat(x, 3, axis=0) for name, x in draw(4, 2)[0].items()}
    joint = model.score_samples(views | {"kind": np.tile(NAMES, 4)})
    assert_allclose(np.exp(joint - model.score_samples(views)), model.predict_proba(views)[::3].ravel(), atol=1e-3)
    draws = model.sample(500, given={"kind": NAMES}, random_state=0)["a"]
    assert_allclose(draws.mean(axis=0)[:, :2], MEANS[:, :2], atol=0.6)


def test_features_ignore_the_target_and_a_file_keeps_the_probabilities(model, tmp_path):
    views, labels = draw(9, 3)
    assert_array_equal(model.transform(views | {"kind": labels}), model.transform(views))
    assert not any("kind" in name for name in model.get_feature_names_out())
    model.save(tmp_path / "model.mvh")
    assert_array_equal(mvh.load(tmp_path / "model.mvh").predict_proba(views), model.predict_proba(views))


@pytest.mark.filterwarnings("ignore:.*no better than the mean")  # One shared unit goes to the nuisance factor.
def test_private_units_that_were_asked_for_are_given_to_the_label_too():
    views, labels = draw(60, 0)
    model = zoo.MultiViewHarmonium(1, 1, target="kind", random_state=0).fit(views, labels)
    assert list(model.get_feature_names_out()) == ["shared_0", "private_a_0", "private_b_0", "private_kind_0"]


def test_an_rdbn_learns_a_yes_or_no_from_six_labels():
    rng, side = np.random.default_rng(0), np.arange(100) % 2
    x = rng.normal(size=(100, 12)) + 2 * side[:, None]
    labels = np.where(np.arange(100) < 6, side, np.nan)
    model = zoo.RDBN(1, {"x": 1}, target="y", families={"y": "bernoulli"}, random_state=0).fit({"x": x}, labels)
    assert np.mean((model.predict_proba({"x": x}) > 0.5) == side) > 0.97
    assert not len(model.history_["step"])


def test_a_number_with_few_labels_keeps_its_slope_and_its_error():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(850, 4))
    y = 5 + 2 * x[:, 0] + rng.normal(size=850)
    model = zoo.MultiViewHarmonium(1, 1, target="y").fit({"x": x[:600]}, np.where(np.arange(600) < 80, y[:600], np.nan))
    mean, std = model.predict({"x": x[600:]}, return_std=True)
    assert np.sqrt(np.mean((mean - 5 - 2 * x[600:, 0]) ** 2)) < 0.45
    assert 0.8 < np.median(std) < 1.3


def test_only_a_column_of_classes_can_be_the_label():
    views = {"x": mvh.Gaussian(2), "y": mvh.Bernoulli(1)}
    for options, message in (
        ({"label": "x", "n_prototypes": 2}, "one column of classes"),
        ({"label": "y"}, "prototypes"),
    ):
        with pytest.raises(ValueError, match=message):
            zoo.MultiViewHarmonium.Energy(views, rngs=nnx.Rngs(0), **options)
