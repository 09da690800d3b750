"""The public calls, against closed forms for a Gaussian."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

import mvh
from mvh.estimators.base import Estimator
from mvh.estimators.scoring import r_squared
from mvh.schema import limits
from mvh.schema.schema import Schema
from tests.estimators.helpers import Normal, make_arrays, make_frames

X, TEST, FRAMES = make_arrays(), make_arrays(25, seed=1), make_frames()
CLASS = np.digitize(X["a"][:, 0], [2.5, 3.5])


@pytest.fixture(scope="module")
def model():
    return Normal(ridge=0).fit(X)


def test_predict_is_least_squares_and_ignores_the_views_own_values(model):
    regression = LinearRegression().fit(X["a"], X["b"])
    mean, std = model.predict(TEST | {"b": np.full((25, 9), "junk")}, "b", return_std=True)
    assert_allclose(mean, regression.predict(TEST["a"]), atol=1e-5)
    assert_allclose(std[0], (X["b"] - regression.predict(X["a"])).std(axis=0), atol=1e-5)


def test_impute_fills_only_the_missing_values(model):
    a = TEST["a"].copy()
    a[::2, 0] = np.nan
    filled, std = model.impute({"a": a}, return_std=True)
    assert_array_equal(filled["a"][~np.isnan(a)], a[~np.isnan(a)])
    assert_array_equal(std["a"] > 0, np.isnan(a))
    expected = LinearRegression().fit(X["a"][:, 1:], X["a"][:, 0]).predict(a[::2, 1:])
    assert_allclose(filled["a"][::2, 0], expected, atol=1e-5)
    assert_array_equal(filled["b"], model.predict({"a": a}, "b"))


def test_score_samples_is_the_density_of_what_is_observed(model):
    def density(train, test):
        return stats.multivariate_normal(train.mean(0), np.cov(train.T, bias=True)).logpdf(test)

    assert_allclose(model.score_samples(TEST), density(np.c_[*X.values()], np.c_[*TEST.values()]), atol=1e-4)
    partial = np.c_[np.full(25, np.nan), TEST["a"][:, 1:]]
    assert_allclose(model.score_samples({"a": partial}), density(X["a"][:, 1:], partial[:, 1:]), atol=1e-4)


def errors(inputs, outputs, test_inputs, test_outputs):
    guesses = LinearRegression().fit(inputs, outputs).predict(test_inputs), outputs.mean(0)
    return np.array([np.sum(((test_outputs - guess) / outputs.std(0)) ** 2) for guess in guesses])


def test_score(model):
    ratios = [np.divide(*errors(X[i], X[o], TEST[i], TEST[o])) for i, o in ["ab", "ba"]]
    assert_allclose([model.score(TEST), r_squared(model, model._encode(TEST))], 1 - np.mean(ratios), atol=1e-6)
    targeted = Normal(ridge=0, target="b").fit(X["a"], X["b"])
    assert_allclose(targeted.score(TEST["a"], TEST["b"]), 1 - ratios[0], atol=1e-6)
    with pytest.raises(ValueError, match="pass it as y"):
        targeted.score(TEST["a"])


def test_score_of_one_view_holds_out_every_other_column():
    a, test = X["a"], TEST["a"]
    ours, of_mean = sum(errors(a[:, i::2], a[:, 1 - i :: 2], test[:, i::2], test[:, 1 - i :: 2]) for i in (0, 1))
    assert_allclose(Normal(ridge=0).fit(a).score(test), 1 - ours / of_mean, atol=1e-6)


def test_explained_variance(model):
    b = TEST["b"].copy()
    b[:8, 1] = np.nan
    features, scaled = model.transform(TEST | {"b": b}), np.ma.masked_invalid(b / X["b"].std(0))
    spread = scaled.var(0) * scaled.count(0)
    shares = [[np.corrcoef(f[~x.mask], x.compressed())[0, 1] ** 2 for x in scaled.T] for f in features.T]
    table = model.explained_variance(TEST | {"b": b})
    assert (list(table.index), list(table.columns)) == (["shared_0", "shared_1"], ["a", "b"])
    assert_allclose(table["b"], shares @ spread.data / spread.sum(), atol=1e-6)
    assert list(model.explained_variance({"b": b})) == ["b"]


def test_samples_are_in_the_callers_units(model):
    n, one = 5000, {"a": TEST["a"][:2]}
    draws = model.sample(n, random_state=0)["b"]
    assert len(np.unique(draws[:, 0])) == n > limits.CHUNK_ROWS
    assert_allclose((draws.mean(0) - X["b"].mean(0)) / X["b"].std(0), 0, atol=4 / n**0.5)
    given = model.sample(n, given=one, random_state=0)
    mean, std = model.predict(one, "b", return_std=True)
    assert (given["a"] == one["a"]).all()
    assert_allclose((given["b"].mean(0) - mean) / std, 0, atol=4 / n**0.5)
    assert_allclose(given["b"].std(0) / std, 1, atol=4 / (2 * n) ** 0.5)


def test_seeds(model):
    def draw(model, seed=None):
        return model.sample(1, random_state=seed)["a"][0, 0]

    assert draw(model, 0) == draw(model, np.int64(0)) != draw(model, 1)
    assert draw(model) != draw(model)
    seeded = Normal(random_state=0).fit(X)
    assert seeded.seed_ == 0 and draw(seeded) == draw(seeded)
    for seed in 2**70, np.random.default_rng(0), np.random.RandomState(0):
        assert 0 <= Normal(random_state=seed).fit(X).seed_ < 2**31


def test_a_row_alone_in_a_batch_or_in_chunks(model, monkeypatch):
    calls = [model.transform, model.score_samples, lambda x: model.predict(x, "a"), lambda x: model.impute(x)["b"]]
    test = mvh.Views(TEST | {"b": np.where(TEST["b"] > 4, np.nan, TEST["b"])})
    whole = [call(test) for call in [*calls, model.score, model.explained_variance]]
    for call, expected in zip(calls, whole, strict=False):
        assert_allclose(call(test[[7]]), expected[[7]])
    monkeypatch.setattr(limits, "CHUNK_ROWS", 7)
    for call, expected in zip([*calls, model.score, model.explained_variance], whole, strict=True):
        assert_allclose(call(test), expected)
    assert_allclose(Normal(ridge=0).fit(X).covariance_, model.covariance_, atol=1e-6)
    assert (model.sample(2, given=test)["a"] == TEST["a"]).all()


def test_dataframes_in_give_dataframes_out():
    model, a = Normal().fit(FRAMES), FRAMES["a"].iloc[::-1]
    for result in model.predict({"a": a}, "b"), *(part["b"] for part in model.impute({"a": a}, return_std=True)):
        assert result.index.equals(a.index) and result.index.name == "id"
        assert result.columns.equals(FRAMES["b"].columns)
    assert list(model.transform({"a": a})) == ["shared_0", "shared_1"]
    assert model.score_samples({"a": a}).index.equals(a.index)
    assert list(model.sample(2)["b"]) == ["b0", "b1", "b2"]
    assert isinstance(model.predict(X, "b"), np.ndarray)
    assert_frame_equal(Normal().fit(X).impute({"a": a})["a"], a)


@pytest.mark.parametrize(
    "labels", [[0, 1, 2], [-1, 7, 2020], ["lo", "mid", "top"], ["1", "2", "3"], [False, True, True], [0, 1, 1]]
)
def test_a_target_of_labels(labels):
    y = np.array(labels)[CLASS]
    partly = np.where(np.arange(60) % 5, y.astype(object), None)
    model = Normal(target="y").fit(X, partly)
    predicted, probabilities = model.predict(X), model.predict_proba(X)
    assert_array_equal(model.classes_, np.unique(y))
    assert predicted.dtype.kind == y.dtype.kind.replace("U", "O")
    assert (predicted == y).mean() > 0.7
    assert_array_equal(model.classes_[probabilities.argmax(axis=1)], predicted)
    assert_allclose(probabilities.sum(axis=1), 1)
    filled = model.impute(X | {"y": partly})["y"]
    assert filled.dtype == predicted.dtype
    assert_array_equal(filled, np.where(np.arange(60) % 5, y, predicted))
    assert set(model.sample(30, random_state=0)["y"]) == set(labels)


@pytest.mark.parametrize(
    ("y", "families", "family"),
    [
        (np.where(np.arange(60) % 5, CLASS, np.nan), None, "categorical"),
        (CLASS, {"y": "gaussian"}, "gaussian"),
        (CLASS > 0, {"y": "bernoulli"}, "bernoulli"),
        (np.arange(60) + 20, None, "gaussian"),
        (CLASS / 2, None, "gaussian"),
        (np.eye(3)[CLASS], None, "bernoulli"),
    ],
)
def test_when_a_target_is_classes(y, families, family):
    model = Normal(target="y", families=families).fit(X, y)
    assert model.families_["y"] == family
    assert model.predict(X).shape == y.shape
    assert hasattr(model, "classes_") == (family == "categorical")


def test_the_target_joins_by_id_and_transform_never_reads_it():
    y = pd.Series(CLASS, FRAMES["a"].index, name="class")
    model = Normal(target="y").fit(FRAMES, y)
    for views in FRAMES, mvh.Views(FRAMES):
        assert_array_equal(clone(model).fit(views, y[::-1]).covariance_, model.covariance_)
    assert_array_equal(clone(model).fit(FRAMES | {"y": y}).covariance_, model.covariance_)
    assert_frame_equal(model.transform(FRAMES | {"y": y}), model.transform(FRAMES))
    assert_frame_equal(clone(model).fit_transform(FRAMES, y), model.transform(FRAMES))
    assert model.predict(FRAMES).name == "class"
    assert list(model.predict_proba(FRAMES)) == [0, 1, 2]
    with pytest.raises(ValueError, match="disagree"):
        clone(model).fit(FRAMES | {"b": FRAMES["b"][::-1]}, CLASS)


def test_y_is_ignored_without_a_target(model):
    assert_array_equal(Normal(ridge=0).fit_transform(X, "ignored"), model.transform(X))


def test_shapes_of_probabilities():
    views = X | {"flags": X["b"] > 3, "same": np.c_[CLASS, 2 - CLASS], "unlike": np.c_[CLASS.astype(str), CLASS > 0]}
    model = Normal(families={"same": "categorical", "unlike": "categorical"}).fit(views)
    assert_array_equal(model.predict_proba(X, "flags"), model.predict(X, "flags").clip(0, 1))
    assert model.predict_proba(X, "same").shape == (60, 2, 3)
    assert [p.shape for p in model.predict_proba(X, "unlike")] == [(60, 3), (60, 2)]
    with pytest.raises(ValueError, match="no classes"):
        model.predict_proba(X, "a")


def test_scikit_learn_tools():
    views, binary = mvh.Views(FRAMES | {"b": FRAMES["b"][:5:-1]}), CLASS > 0
    assert cross_val_score(Normal(), views, cv=3).min() > 0.8
    for scoring in "accuracy", "roc_auc", "average_precision":
        assert cross_val_score(Normal(target="y"), views, binary, cv=2, scoring=scoring).min() > 0.75
    assert GridSearchCV(Normal(), {"ridge": [100, 0.01]}, cv=2).fit(views).best_params_ == {"ridge": 0.01}
    pipeline = make_pipeline(Normal(), LogisticRegression())
    assert cross_val_score(pipeline, views, binary, cv=2).min() > 0.75
    assert_array_equal(pickle.loads(pickle.dumps(pipeline.fit(X, binary))).predict(X), pipeline.predict(X))
    framed = clone(Normal().set_output(transform="pandas"))
    assert list(framed.fit_transform(X)) == list(framed.fit(X).transform(X)) == ["shared_0", "shared_1"]
    assert framed.transform(views).index.equals(views.index)
    assert "Normal" in framed._repr_html_()


def unpickled_without(model, *names):
    """The model as it is read from a pickle that lacks these attributes."""
    for name in names:
        delattr(model, name)
    return pickle.loads(pickle.dumps(model))


def test_a_pickle_that_lacks_an_argument_gets_its_default():
    fitted = Normal(3, scale=False).fit(X)
    expected = fitted.transform(X)
    loaded = unpickled_without(fitted, "ridge", "progress")
    assert loaded.get_params() == Normal(3, scale=False).get_params()
    assert_array_equal(loaded.transform(X), expected)


class Narrow(mvh.zoo.RBM):
    def __init__(self, sweeps=7):
        super().__init__(2, sweeps=sweeps)


def test_a_pickled_subclass_gets_its_own_defaults_and_then_those_of_its_base():
    assert vars(unpickled_without(Narrow(), "sweeps", "batch_size")).items() >= {
        ("sweeps", 7),
        ("n_hidden", 2),
        ("batch_size", mvh.zoo.RBM().batch_size),
    }


@pytest.mark.parametrize("name", mvh.zoo.__all__)
def test_a_current_pickle_gains_no_attribute(name):
    model = getattr(mvh.zoo, name)()
    assert vars(pickle.loads(pickle.dumps(model))) == vars(model)


def test_a_failed_fit_changes_nothing():
    model = Normal().fit(X)
    expected = model.transform(X)
    with pytest.raises(ValueError, match="ridge"):
        model.set_params(ridge=-1).fit({"other": X["a"]})
    assert_array_equal(model.transform(X), expected)
    with pytest.raises(ValueError, match="ridge"):
        (fresh := clone(model)).fit(X)
    with pytest.raises(NotFittedError):
        fresh.transform(X)
    assert not hasattr(fresh, "mean_")


def test_fitting_on_encoded_data(model):
    data = model._encode(X)
    upper = Normal(ridge=0)._fit_encoded(Schema.of_blocks(model.schema_.blocks, data), data)
    assert_allclose(upper.transform(data), model.transform(X), atol=1e-12)  # Sums are taken in another order.
    assert upper.score(data) == pytest.approx(model.score(X), abs=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict(X), "Say which view"),
        (lambda m: m.predict(X, "bb"), "Did you mean 'b'"),
        (lambda m: m.sample(0), "positive whole number"),
        (lambda m: m.sample(2.0), "positive whole number"),
        (lambda m: m.set_params(n_component=1), "Did you mean 'n_components'"),
        (lambda m: Normal(target="label").fit(X), "'label'.*pass it as y"),
        (lambda m: Normal(scale="no").fit(X), "scale must be"),
        (lambda m: Normal(random_state=-1).fit(X), "random_state must be"),
    ],
)
def test_bad_arguments(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)


@pytest.mark.parametrize("call", ["transform", "impute", "score", "score_samples", "explained_variance", "sample"])
def test_calls_that_cannot_be_answered(call):
    class Mute(Estimator):
        def _fit(self, data):
            pass

    argument = 1 if call == "sample" else X
    with pytest.raises(NotFittedError):
        getattr(Mute(), call)(argument)
    with pytest.raises(NotImplementedError, match=r"Mute can't .* LinearGaussian can"):
        getattr(Mute().fit(X), call)(argument)


@pytest.mark.parametrize("call", ["transform", "impute", "score", "score_samples"])
def test_nan_from_a_model_is_never_returned(call, monkeypatch):
    broken = Normal().fit(X)
    broken.mean_ = broken.mean_ * np.nan
    monkeypatch.setattr(broken, "_log_likelihood", lambda data: np.full(60, np.nan))
    with pytest.raises(mvh.DivergenceError):
        getattr(broken, call)({"a": X["a"]})


def test_progress(model, capsys, monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_ROWS", 30)
    for progress in None, False, True:
        Normal(progress=progress).fit(X).transform(X)
        out, err = capsys.readouterr()
        assert not out and ("60/60" in err) == bool(progress)


def test_a_pandas_category_lists_the_classes_but_does_not_order_them():
    y = pd.Series(pd.Categorical(np.where(CLASS > 0, "yes", "no"), ["yes", "no"]))
    assert cross_val_score(Normal(target="y"), mvh.Views(X), y, cv=2, scoring="roc_auc").min() > 0.9
    assert list(Normal(target="y").fit(X, y.cat.add_categories("maybe")).classes_) == ["maybe", "no", "yes"]


def test_labels_that_scikit_learn_would_pair_with_other_rows_are_reported():
    a, b = make_frames().values()
    y = b["b0"].sample(frac=1, random_state=0)
    with pytest.warns(mvh.FitWarning, match="pair rows by position"):
        cross_val_score(Normal(target="y"), mvh.Views({"a": a}), y, cv=2)
    with pytest.warns(mvh.FitWarning, match="another order"):
        make_pipeline(Normal(), LinearRegression()).fit({"a": a}, y)
    assert Normal(target="y").fit(a, y).score(a, y) > 0.9


def test_predicting_a_view_from_itself_alone_is_reported():
    a, b = make_arrays().values()
    with pytest.warns(mvh.FitWarning, match="X holds only 'view0'"):
        Normal().fit([a, b]).predict(np.c_[b, b[:, 0]], "view0")


def test_a_setting_of_a_part_that_is_left_to_the_model():
    with pytest.raises(ValueError, match="extra is None"):
        Normal().set_params(extra__ridge=1)
    assert Normal().set_params(extra__ridge=1, extra=Normal()).extra.ridge == 1
