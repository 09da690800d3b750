import copy

import numpy as np
import pandas as pd
import pytest

import mvh
from mvh.testing import check_estimator
from mvh.testing.estimator import CHECKS
from mvh.testing.estimator_case import EstimatorCase
from tests.estimators import helpers
from tests.estimators.helpers import make_arrays

NOISE = np.random.default_rng(0)


class Normal(helpers.Normal):
    """Sound as it stands: it takes 0 and 1 as amounts."""

    _families = ("gaussian", "categorical")


def after(method, change):
    """A method of Normal's, with its result passed through `change(result, model)`."""
    return {method: lambda self, *args, **options: change(getattr(Normal, method)(self, *args, **options), self)}


def changes_its_argument(self, data):
    Normal._fit(self, data)
    self.ridge *= 2


def changes_the_data(self, X, y=None):
    X["shared"] += 1
    return Normal.fit(self, X, y)


def refuses_missing_values(self, data):
    raise ValueError("Input contains NaN.")


def peeks(self, X, view=None, **options):
    return self.impute(X)[view] if view in X and not options else Normal.predict(self, X, view, **options)


def blind_when_blank(self, data):
    seen = np.any([~np.isnan(x).reshape(len(x), -1).all(axis=1) for x in data.values()], axis=0)
    return Normal._transform(self, data) / seen[:, None]


def forgets(self, meta, arrays):
    Normal._restore(self, meta, arrays | {"mean": 0 * arrays["mean"]})


def unseeded(self, data):
    Normal._fit(self, data)
    self.mean_ = self.mean_ + NOISE.normal(0, 0.01, self.mean_.shape)


def without_jacobian(self, X):
    return self._log_likelihood(self._encode(X))


def reads_labels(self, X):
    blind = copy.copy(self)
    blind.schema_ = copy.copy(self.schema_)
    object.__setattr__(blind.schema_, "target", None)
    return Normal.transform(blind, X)


def fails(self, *arguments):
    raise AttributeError("no sampler")


FAULTS = {
    "a constructor that converts": (
        "constructor",
        {"__init__": lambda self, ridge=1: Normal.__init__(self, ridge=2.0 * ridge)},
    ),
    "a changed argument": ("fit", {"_fit": changes_its_argument}),
    "changed data": ("fit", {"fit": changes_the_data}),
    "no missing values": ("fit", {"_fit": refuses_missing_values}),
    "other units": ("predict", after("predict", lambda x, _: x / 1000)),
    "lost ids": ("predict", after("predict", lambda x, _: np.asarray(x))),
    "rounded observations": ("impute", after("impute", lambda x, _: x | {"shared": x["shared"].astype("float32")})),
    "unnamed features": ("transform", after("_feature_names", lambda x, _: ["shared_0"] * 2)),
    "a free energy": ("likelihood", after("_log_likelihood", lambda x, _: x + 3)),
    "a batch's own mean": ("batches", after("_transform", lambda x, _: x - x.mean(axis=0))),
    "noisy features": ("batches", after("_transform", lambda x, _: x + NOISE.normal(0, 1e-4, x.shape))),
    "a view's own values": ("own_values", {"predict": peeks}),
    "variances in the wrong units": (
        "deviations",
        after("_infer", lambda x, _: {b: (m, v if v is None else 1e12 * v) for b, (m, v) in x.items()}),
    ),
    "unseeded draws": ("sample", {"_sample": lambda self, n, data, seed: Normal._sample(self, n, data, None)}),
    "means for draws": ("sample", {"_families": None}),
    "the wrong refusal": ("sample", {"_sample": fails}),
    "NaN for a blank row": ("gaps", {"_transform": blind_when_blank}),
    "an array lost in loading": ("saving", {"_restore": forgets}),
    "an unseeded fit": ("refit", {"_fit": unseeded}),
    "no Jacobian": ("units", {"score_samples": without_jacobian}),
    "features that read the labels": ("target", {"transform": reads_labels}),
}


@pytest.mark.parametrize(("check", "members"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(check, members):
    with pytest.raises(AssertionError, match=rf"^Faulty fails the check '{check}'"):
        check_estimator(type("Faulty", (Normal,), members)())


class Particular(helpers.Normal):
    """It asks for a view by name, takes only 0 and 1, and draws no samples."""

    def _sample(self, n, data, seed):
        self._unsupported("draw samples")

    def _fit(self, data):
        if not np.isin(np.nan_to_num(data["pixels"]), (0, 1)).all():
            raise ValueError("Pixels must be 0 or 1.")
        super()._fit(data)


@pytest.mark.filterwarnings("ignore:X holds only")
def test_a_particular_model_is_given_data_that_it_takes():
    trial = EstimatorCase(Particular(), None, 0)
    assert set(CHECKS) - set(CHECKS.run(trial, "It")) == {"sample", "units"}
    assert trial.model.families_ == {"pixels": "bernoulli", "x": "bernoulli"}


@pytest.mark.parametrize(
    ("model", "X"),
    [
        (Normal(target="b"), make_arrays()),
        (Normal(), make_arrays()["a"]),
        (helpers.Normal(scale=False, families={"counts": "poisson"}), None),
        (mvh.zoo.RidgeBaseline(target="y"), {"x": make_arrays()["a"], "y": pd.Series(["p", "q", "r"] * 20)}),
    ],
)
def test_sound_models_pass_and_are_left_unfitted(model, X):
    assert check_estimator(model, X) is None
    assert not model.__sklearn_is_fitted__() and model.random_state is None


def test_a_class_is_refused():
    with pytest.raises(TypeError, match="Pass a model"):
        check_estimator(Normal)
