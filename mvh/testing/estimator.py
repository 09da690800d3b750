"""Checks on what each call of a fitted estimator returns.

Checks on making an estimator: constructing, fitting, fitting again on other terms, saving and loading.

Whether an estimator keeps the promises that every model makes.
"""

import pickle
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_validate

from mvh.data.containers import Name
from mvh.data.views import Views
from mvh.errors import FitWarning
from mvh.estimators.saving import load
from mvh.evaluation.comparison import title_of
from mvh.evaluation.tasks import is_sequential
from mvh.testing.checklist import Checklist, Inconclusive, require
from mvh.testing.estimator_case import EstimatorCase, Tables, as_numbers, cells, difference, identical, rows

_FAR = 30
"""A prediction this many training deviations from the training mean is in the wrong units."""
_UNITS = "Give results in the caller's units, in the shape of the view, with its ids and columns."


def predict(t: EstimatorCase) -> None:
    """`predict` gives a view's shape, ids and columns, in the caller's units, or raises NotImplementedError."""
    for name in t.modelled:
        found = t.ask("predict", t.model.predict, t.test, name)
        _require_like(t, name, found, "predict")
        seen, values = pd.DataFrame(as_numbers(t.train[name])), as_numbers(found)
        if name in t.of_family("gaussian"):
            away = np.nanmin(np.abs(values - seen.mean().to_numpy())[:, seen.count() > 0], axis=0)
            away /= t.spread(name)[seen.count() > 0]
            require(away.max() < _FAR, f"predictions of {name!r} are {away.max():.3g} deviations off", _UNITS)
            constant = (seen.nunique() == 1).to_numpy()
            same = values[:, constant] == seen.max().to_numpy()[constant]
            require(same.all(), f"a constant column of {name!r} is not predicted as that constant", _UNITS)
    for name in t.inputs:
        try:
            t.model.predict(t.test, name)
        except NotImplementedError:
            continue
        require(False, f"it predicts its input {name!r}", "Raise NotImplementedError for a view in inputs_.")


def own_values(t: EstimatorCase) -> None:
    """`predict` never reads the view that it predicts."""
    for name in t.modelled:
        others = {other: x for other, x in t.test.items() if other != name}
        first = t.ask("predict", t.model.predict, t.test, name)
        for views in [t.test | {name: scrambled(t.test[name])}, *([others] if others else [])]:
            same = identical(first, t.model.predict(views, name))
            remedy = "Hide the view before inferring it; `impute` is the call that uses its observed entries."
            require(same, f"the prediction of {name!r} depends on that view's own values", remedy)


def impute(t: EstimatorCase) -> None:
    """`impute` fills every gap and leaves observed entries untouched, or raises NotImplementedError."""
    views = t.test | {name: blanked(t.test[name], slice(i, None, 5)) for i, name in enumerate(t.modelled[:5])}
    filled = t.ask("impute", t.model.impute, views)
    for name in t.modelled:
        _require_like(t, name, filled[name], "impute")
        _require_kept(views[name], cells(filled[name]), f"impute changes observed entries of {name!r}")


def deviations(t: EstimatorCase) -> None:
    """`return_std=True` gives the same means and their deviations, or raises NotImplementedError."""
    name = next((name for name in t.of_family("gaussian") if name in t.modelled), t.modelled[0])
    mean, std = t.ask("std", t.model.predict, t.test, name, return_std=True)
    without, beside = ({"predict": as_numbers(x) / t.spread(name)} for x in (t.model.predict(t.test, name), mean))
    found = difference(without, beside, 1e-3)
    require(not found, f"with return_std=True, {found}", "Return the same means.")
    require(np.shape(std) == np.shape(mean), f"the deviations of {name!r} have shape {np.shape(std)}", _UNITS)
    if name in t.of_family("gaussian"):
        kinds, spread = pd.DataFrame(cells(t.train[name])).nunique(), as_numbers(std) / t.spread(name)
        varying, constant = spread[:, kinds > 1], spread[:, kinds == 1]
        sound = np.all((varying >= 0) & (varying < 100 * _FAR)) and varying.any() and np.all(constant == 0)
        remedy = "Give positive deviations in the caller's units, and 0 for a constant column."
        require(sound, f"the deviations of {name!r} run from {varying.min():.3g} to {varying.max():.3g}", remedy)


def transform(t: EstimatorCase) -> None:
    """`transform` gives finite features with distinct names, or raises NotImplementedError."""
    features = t.ask("transform", t.model.transform, t.test)
    names, n = list(t.model.get_feature_names_out()), len(t.test[t.modelled[0]])
    named = np.shape(features) == (n, len(set(names))) and list(getattr(features, "columns", names)) == names
    remedy = "Give a row for each row of X, and a column for each of get_feature_names_out()."
    require(named, f"transform gives shape {np.shape(features)} for {n} rows and {len(set(names))} names", remedy)
    require(np.isfinite(as_numbers(features)).all(), "transform gives NaN or infinity", "Infer gaps, or sum them out.")
    shares = t.model.explained_variance(t.test)
    sound = list(shares.index) == names and ((shares >= 0) & (shares <= 1)).all(axis=None)
    require(sound, "explained_variance is not a share for each feature and view", "Leave it to the base class.")


def sample(t: EstimatorCase) -> None:
    """`sample` gives seeded draws of each view and keeps what is given, or raises NotImplementedError."""
    fullest = min(t.modelled, key=lambda name: pd.isna(cells(t.test[name])).mean())
    given = t.inputs | ({fullest: t.test[fullest]} if len(t.modelled) > 1 else {})
    for conditional in dict.fromkeys([bool(t.inputs), bool(given)]):
        options, batch = ({"given": given}, (8, len(t.test[fullest]))) if conditional else ({}, (8,))
        first, again = (t.ask("sample", t.model.sample, 8, **options, random_state=0) for _ in range(2))
        varies = False
        for name in t.modelled:
            wanted = (*batch, *np.shape(t.train[name])[1:])
            require(np.shape(first[name]) == wanted, f"draws of {name!r} have shape {np.shape(first[name])}", _UNITS)
            same = identical(first[name], again[name])
            require(same, f"the same random_state gives other draws of {name!r}", "Draw from that seed alone.")
            varies |= bool((pd.DataFrame(cells(first[name])).nunique() > 1).any())
            if conditional and name == fullest and name in given:
                for draw in first[name]:
                    _require_kept(given[name], cells(draw), f"sample changes the given entries of {name!r}")
            elif "bernoulli" in t.model.families_[name]:
                _require_binary(t, name, np.reshape(np.asarray(first[name]), (-1, *wanted[len(batch) :])))
        certain = conditional or not set(t.modelled) & set(t.of_family("gaussian"))
        require(varies or certain, "every draw is the same", "Give each draw its own random numbers.")


def likelihood(t: EstimatorCase) -> None:
    """`score_samples` is the log-likelihood of each row's observed entries, or raises NotImplementedError."""
    views = t.scored(t.test)
    found, n = t.ask("score_samples", t.model.score_samples, views), len(t.test[t.modelled[0]])
    sound = np.shape(found) == (n,) and np.isfinite(found).all()
    require(sound, f"score_samples of {n} rows is not {n} finite numbers", "Sum gaps out, and give a number a row.")
    nothing = float(np.ravel(t.model.score_samples(unobserved(t, views)))[0])
    remedy = "Subtract log Z: a free energy or a pseudo-likelihood is no log-likelihood."
    require(abs(nothing) < 0.5, f"a row with nothing observed has log-likelihood {nothing:.3g}, not 0", remedy)


def score(t: EstimatorCase) -> None:
    """`score` is the share of the training mean's squared error that the model removes."""
    found = t.ask("predict", t.model.score, t.test)
    require(np.isfinite(found) and found <= 1, f"score is {found}", "Give 1 - SSE / SSE of the training mean.")


def scrambled(x: Any) -> Any:
    """A view with other values under the same ids."""
    return x.iloc[::-1].set_axis(x.index) if isinstance(x, pd.DataFrame) else x[::-1]


def blanked(x: Any, which: slice) -> Any:
    """A view with these rows missing."""
    gone = np.isin(np.arange(len(x)), np.arange(len(x))[which]).reshape(-1, *[1] * (x.ndim - 1))
    if isinstance(x, pd.DataFrame):
        return x.mask(np.broadcast_to(gone, x.shape))
    return np.where(gone, np.nan, x if x.dtype.kind in "biuf" else x.astype(object))


def unobserved(t: EstimatorCase, views: Tables) -> Tables:
    """One row, in which only the model's inputs are known."""
    return {name: x if name in t.inputs else blanked(x, slice(None)) for name, x in rows(views, [0]).items()}


def _require_binary(t: EstimatorCase, name: Name, draws: np.ndarray) -> None:
    seen = as_numbers(t.train[name])
    binary = (np.isin(seen, (0, 1)) | np.isnan(seen)).all(axis=0) & np.isfinite(seen).any(axis=0)
    strange = np.setdiff1d(as_numbers(draws)[:, binary], (0, 1))
    require(not strange.size, f"draws of 0/1 columns of {name!r} include {strange[:3]}", "Give draws, not means.")


def _require_like(t: EstimatorCase, name: Name, found: Any, call: str) -> None:
    view = t.test[name]
    require(
        np.shape(found) == view.shape, f"{call} gives shape {np.shape(found)} for {name!r}, not {view.shape}", _UNITS
    )
    if isinstance(view, pd.DataFrame):
        labelled = isinstance(found, pd.DataFrame) and all(map(pd.Index.equals, found.axes, view.axes))
        require(labelled, f"{call} loses the ids or columns of {name!r}", _UNITS)
    known = ~pd.isna(cells(t.train[name])).all(axis=0)
    sound = not pd.isna(cells(found)[:, known]).any() and not np.isinf(as_numbers(found)).any()
    require(sound, f"{call} gives NaN or infinity in {name!r}", "Infer gaps, or sum them out; never compute with NaN.")


def _require_kept(given: Any, found: np.ndarray, fault: str) -> None:
    observed = ~pd.isna(cells(given))
    require(np.all(cells(given)[observed] == found[observed]), fault, "Copy them from the input, bit for bit.")


_FACTOR = 1024
"""A power of two, so that standardised values keep every bit, and a fit takes the very same steps."""


def constructor(t: EstimatorCase) -> None:
    """A constructor only stores its arguments, under their own names, and `random_state` is one of them."""
    require("random_state" in t.estimator.get_params(), "it takes no random_state", "Add it: `mvh fit` sets it.")
    try:
        clone(t.estimator).predict({"x": np.ones((2, 2)), "y": np.ones((2, 2))}, "y")
    except (NotFittedError, NotImplementedError):
        return
    require(False, "predict answers before any fit", "Raise scikit-learn's NotFittedError.")


def fit(t: EstimatorCase) -> None:
    """`fit` returns the model, and changes neither its arguments nor the data."""
    require(t.fit() is t.model, "fit doesn't return the model", "End it with `return self`.")
    changed = _changed_arguments(t.estimator, t.model)
    require(not changed, f"fit changes the arguments {changed}", "Keep what is learned in attributes ending in _.")
    for name, x in t.train.items():
        same = name in t.passed and identical(x, t.passed[name])
        require(same, f"fit changes the caller's view {name!r}", "Work on a copy.")


def saving(t: EstimatorCase) -> None:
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


def refit(t: EstimatorCase) -> None:
    """A second fit with the same seed and data gives the same model, whatever the first left behind."""
    found = difference(t.usual, t.answers(t.model.fit(t.train), t.test), 1e-5)
    require(not found, f"after a second fit, {found}", "Start afresh in fit, and draw only from random_state.")


def units(t: EstimatorCase) -> None:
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


def target(t: EstimatorCase) -> None:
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
        for views in t.test, t.test | {name: scrambled(t.test[name])}:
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


def check_estimator(estimator: Any, X: Any = None, *, random_state: int = 0) -> None:
    """Check that a model keeps the promises of mvh's estimators. It is cloned, and fitted about four times.

    A call that raises `NotImplementedError` is taken as unsupported. How well the model predicts is not judged.

    Args:
        estimator: a model, best with small sizes and few epochs.
        X: views to try it on, with at least 20 rows. By default, the first of several small sets that it can fit.
        random_state: seeds the data, and the model if it has no seed of its own.

    Raises:
        AssertionError: at the first check that fails, with its name, what was found and the remedy.
    """
    if isinstance(estimator, type) or not hasattr(estimator, "get_params"):
        raise TypeError(f"Pass a model, such as mvh.zoo.RBM(4) or mvh.EnergyModel(Wings); got {estimator!r}.")
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        CHECKS.run(EstimatorCase(estimator, X, random_state), title_of(estimator))


def batches(t: EstimatorCase) -> None:
    """A row's results are deterministic, and depend on no other row; in a time series, on no later row."""
    found = difference(t.usual, t.answers(t.model, t.test), 0)
    require(not found, f"on a second call {found}", "Take any random numbers from a fixed seed, the same for each row.")
    if is_sequential(t.model):
        trials = [(slice(3), "without the later rows"), (slice(1), "for the first row alone")]
    else:
        trials = [(slice(None, None, -1), "with the rows reversed"), (slice(2, 3), "for one row alone")]
    for which, how in trials:
        expected = {call: x[which] for call, x in t.usual.items()}
        found = difference(expected, t.answers(t.model, rows(t.test, which)), 1e-3)
        require(not found, f"{how}, {found}", "Take means, scales and stopping rules from the fit, not from the batch.")


def gaps(t: EstimatorCase) -> None:
    """A row with nothing observed has finite results, and an absent view is the same as one of NaN."""
    for call, x in t.answers(t.model, unobserved(t, t.test)).items():
        finite = np.isfinite(x) == np.isfinite(t.usual[call][0])
        require(finite.all(), f"{call} is not finite where nothing is observed", "Fall back on the model's marginals.")
    if len(t.scored(t.test)) - len(t.inputs) > 1:  # Otherwise there might be nothing left to pass.
        name = next(name for name in t.scored(t.test) if name in t.modelled)
        blank = t.answers(t.model, t.test | {name: blanked(t.test[name], slice(None))})
        found = difference(blank, t.answers(t.model, {n: x for n, x in t.test.items() if n != name}), 1e-3)
        require(not found, f"when {name!r} is absent and not NaN, {found}", "Treat both as missing.")


CHECKS = Checklist(
    constructor,
    fit,
    predict,
    impute,
    transform,
    likelihood,
    batches,
    own_values,
    deviations,
    sample,
    score,
    gaps,
    saving,
    refit,
    units,
    target,
)
