"""Checks on making an estimator: constructing, fitting, fitting again on other terms, saving and loading."""

import pickle
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_validate

from mvh.data.views import Views
from mvh.estimators.persistence import load
from mvh.testing import calls
from mvh.testing.checklist import Inconclusive, require
from mvh.testing.fitted import Trial, as_numbers, cells, difference, identical

_FACTOR = 1024
"""A power of two, so that standardised values keep every bit, and a fit takes the very same steps."""


def constructor(t: Trial) -> None:
    """A constructor only stores its arguments, under their own names, and `random_state` is one of them."""
    require("random_state" in t.estimator.get_params(), "it takes no random_state", "Add it: `mvh fit` sets it.")
    try:
        clone(t.estimator).predict({"x": np.ones((2, 2)), "y": np.ones((2, 2))}, "y")
    except (NotFittedError, NotImplementedError):
        return
    require(False, "predict answers before any fit", "Raise scikit-learn's NotFittedError.")


def fit(t: Trial) -> None:
    """`fit` returns the model, and changes neither its arguments nor the data."""
    require(t.fit() is t.model, "fit doesn't return the model", "End it with `return self`.")
    changed = _changed_arguments(t.estimator, t.model)
    require(not changed, f"fit changes the arguments {changed}", "Keep what is learned in attributes ending in _.")
    for name, x in t.train.items():
        same = name in t.passed and identical(x, t.passed[name])
        require(same, f"fit changes the caller's view {name!r}", "Work on a copy.")


def saving(t: Trial) -> None:
    """A model that is saved and loaded, or pickled, gives the same results."""
    with tempfile.TemporaryDirectory() as folder:
        t.ask("save", t.model.save, Path(folder, "model.mvh"))
        copies = {"saving and loading": load(Path(folder, "model.mvh"), energy=list(set(_classes_in(t.model))))}
    try:
        pickled = pickle.dumps(t.model)
    except (AttributeError, pickle.PicklingError):  # A lambda, or a class inside a function, has no name to go by.
        pass
    else:
        copies["pickling"] = pickle.loads(pickled)
    for how, other in copies.items():
        changed = ["its class"] if type(other) is not type(t.model) else _changed_arguments(t.model, other)
        require(not changed, f"{how} changes {changed}", "Store each argument under its own name.")
        found = difference(t.usual, t.answers(other, t.test), 1e-6)
        require(
            not found, f"after {how}, {found}", "Keep all that is learned in the energy's nnx.Params and Variables."
        )


def refit(t: Trial) -> None:
    """A second fit with the same seed and data gives the same model, whatever the first left behind."""
    found = difference(t.usual, t.answers(t.model.fit(t.train), t.test), 1e-5)
    require(not found, f"after a second fit, {found}", "Start afresh in fit, and draw only from random_state.")


def units(t: Trial) -> None:
    """With `scale=True`, a change of a Gaussian view's units changes results only by those units."""
    names = t.of_family("gaussian")
    if not names or not t.model.get_params().get("scale", True):
        raise Inconclusive
    train, test = ({n: x * float(_FACTOR) if n in names else x for n, x in part.items()} for part in (t.train, t.test))
    expected = dict(t.usual)
    for name in set(names) & set(t.modelled):
        if (call := f"predict of {name!r}") in expected:
            expected[call] = expected[call] * _FACTOR
        if "score_samples" in expected:
            varies = pd.DataFrame(cells(t.train[name])).nunique().to_numpy() > 1
            observed = np.isfinite(as_numbers(t.test[name]))[:, varies].sum(axis=1, keepdims=True)
            expected["score_samples"] = expected["score_samples"] - observed * np.log(_FACTOR)
    found = difference(expected, t.answers(clone(t.estimator).fit(train), test), 1e-3)
    remedy = "Fit in scaled units, and scale results back; a log-likelihood takes the Jacobian."
    require(not found, f"with {names} multiplied by {_FACTOR}, beyond what that explains, {found}", remedy)


def target(t: Trial) -> None:
    """With `target=`, `y` is that view and `predict` defaults to it, while `transform` never reads it."""
    params = t.estimator.get_params()
    if "target" not in params or len(t.train) < 2:
        raise Inconclusive
    name = next((name for name in t.train if str(name) == str(params["target"])), t.modelled[-1])
    X, others = (Views({n: x for n, x in part.items() if n != name}) for part in (t.train, t.test))
    split, options = [(np.arange(X.shape[0]),) * 2], {"return_estimator": True, "error_score": "raise"}
    estimator = clone(t.estimator).set_params(target=name)
    (t.labelled,) = t.ask("target", cross_validate, estimator, X, t.train[name], cv=split, **options)["estimator"]
    default, named = t.labelled.predict(others), t.labelled.predict(t.test, name)
    same = identical(default, named)
    require(same, f"predict(X) is not the prediction of the target {name!r}", "Default `view` to the target.")
    if name in t.of_family("categorical") and cells(named).shape[1] == 1:
        chances, classes = as_numbers(t.labelled.predict_proba(others)), t.labelled.classes_
        sound = np.allclose(chances.sum(axis=1), 1, atol=1e-4) and list(classes[chances.argmax(1)]) == list(
            cells(named)[:, 0]
        )
        require(sound, "predict_proba disagrees with predict", "Give rows that sum to 1, in the order of classes_.")
    if "transform" not in t.refusals:
        for views in t.test, t.test | {name: calls.scrambled(t.test[name])}:
            pair = [{"transform": as_numbers(t.labelled.transform(part))} for part in (others, views)]
            found = difference(pair[0], pair[1], 0)
            require(not found, f"given the target's values, {found}", "Hide the target, or features leak the labels.")


def _changed_arguments(before: Any, after: Any) -> list[str]:
    """Among those that are plain values. Others may be copies that don't compare equal."""
    old, new = before.get_params(), after.get_params()
    return [key for key, x in old.items() if isinstance(x, int | float | str | None) and key in new and new[key] != x]


def _classes_in(value: Any) -> Iterator[type]:
    """Every class that loading might need to be given."""
    yield value if isinstance(value, type) else type(value)
    if hasattr(value, "get_params") and not isinstance(value, type):
        value = value.get_params(deep=False)
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        yield from _classes_in(item)
