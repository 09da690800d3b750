"""`check_estimator`: whether an estimator keeps the contract that all of mvh's models share.

The checks cover constructing and fitting, what each method of a fitted model returns, and what must not change those
results: other rows, saving and loading, a second fit, and the units of the data.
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
"""A prediction this many standard deviations from the training mean is in the wrong units."""
_UNITS = "Give results in the caller's units, in the shape of the view, with its ids and columns."


_FACTOR = 1024
"""The change of units that is tried. With a power of two, standardised values and so the fit are exactly the same."""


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


def constructor(case: EstimatorCase) -> None:
    """A constructor only stores its arguments, under their own names, and `random_state` is one of them."""
    require("random_state" in case.estimator.get_params(), "it takes no random_state", "Add it: `mvh fit` sets it.")
    try:
        clone(case.estimator).predict({"x": np.ones((2, 2)), "y": np.ones((2, 2))}, "y")
    except (NotFittedError, NotImplementedError):
        return
    require(False, "predict answers before any fit", "Raise scikit-learn's NotFittedError.")


def fit(case: EstimatorCase) -> None:
    """`fit` returns the model, and changes neither its arguments nor the data."""
    require(case.fit() is case.model, "fit doesn't return the model", "End it with `return self`.")
    changed = _changed_arguments(case.estimator, case.model)
    require(not changed, f"fit changes the arguments {changed}", "Keep what is learned in attributes ending in _.")
    for name, x in case.train.items():
        same = name in case.passed and identical(x, case.passed[name])
        require(same, f"fit changes the caller's view {name!r}", "Work on a copy.")


def predict(case: EstimatorCase) -> None:
    """`predict` gives a view's shape, ids and columns, in the caller's units, or raises NotImplementedError."""
    for name in case.modelled:
        found = case.call_or_skip("predict", case.model.predict, case.test, name)
        _require_like(case, name, found, "predict")
        seen = pd.DataFrame(as_numbers(case.train[name]))
        values = as_numbers(found)
        if name in case.of_family("gaussian"):
            distance = np.nanmin(np.abs(values - seen.mean().to_numpy())[:, seen.count() > 0], axis=0)
            distance /= case.column_std(name)[seen.count() > 0]
            require(distance.max() < _FAR, f"predictions of {name!r} are {distance.max():.3g} deviations off", _UNITS)
            constant = (seen.nunique() == 1).to_numpy()
            same = values[:, constant] == seen.max().to_numpy()[constant]
            require(same.all(), f"a constant column of {name!r} is not predicted as that constant", _UNITS)
    for name in case.inputs:
        try:
            case.model.predict(case.test, name)
        except NotImplementedError:
            continue
        require(False, f"it predicts its input {name!r}", "Raise NotImplementedError for a view in inputs_.")


def own_values(case: EstimatorCase) -> None:
    """`predict` never reads the view that it predicts."""
    for name in case.modelled:
        others = {other: x for other, x in case.test.items() if other != name}
        first = case.call_or_skip("predict", case.model.predict, case.test, name)
        for views in [case.test | {name: scrambled(case.test[name])}, *([others] if others else [])]:
            same = identical(first, case.model.predict(views, name))
            remedy = "Hide the view before inferring it; `impute` is the call that uses its observed entries."
            require(same, f"the prediction of {name!r} depends on that view's own values", remedy)


def impute(case: EstimatorCase) -> None:
    """`impute` fills every missing value and leaves observed entries untouched, or raises NotImplementedError."""
    views = case.test | {
        name: with_missing_rows(case.test[name], slice(i, None, 5)) for i, name in enumerate(case.modelled[:5])
    }
    filled = case.call_or_skip("impute", case.model.impute, views)
    for name in case.modelled:
        _require_like(case, name, filled[name], "impute")
        _require_kept(views[name], cells(filled[name]), f"impute changes observed entries of {name!r}")


def deviations(case: EstimatorCase) -> None:
    """`return_std=True` gives the same means and their standard deviations, or raises NotImplementedError."""
    name = next((name for name in case.of_family("gaussian") if name in case.modelled), case.modelled[0])
    mean, std = case.call_or_skip("std", case.model.predict, case.test, name, return_std=True)
    without, beside = (
        {"predict": as_numbers(x) / case.column_std(name)} for x in (case.model.predict(case.test, name), mean)
    )
    found = difference(without, beside, 1e-3)
    require(not found, f"with return_std=True, {found}", "Return the same means.")
    require(np.shape(std) == np.shape(mean), f"the deviations of {name!r} have shape {np.shape(std)}", _UNITS)
    if name in case.of_family("gaussian"):
        n_distinct = pd.DataFrame(cells(case.train[name])).nunique()
        relative_std = as_numbers(std) / case.column_std(name)
        varying = relative_std[:, n_distinct > 1]
        constant = relative_std[:, n_distinct == 1]
        valid = np.all((varying >= 0) & (varying < 100 * _FAR)) and varying.any() and np.all(constant == 0)
        remedy = "Give positive deviations in the caller's units, and 0 for a constant column."
        require(valid, f"the deviations of {name!r} run from {varying.min():.3g} to {varying.max():.3g}", remedy)


def transform(case: EstimatorCase) -> None:
    """`transform` gives finite features with distinct names, or raises NotImplementedError."""
    features = case.call_or_skip("transform", case.model.transform, case.test)
    names = list(case.model.get_feature_names_out())
    n = len(case.test[case.modelled[0]])
    named = np.shape(features) == (n, len(set(names))) and list(getattr(features, "columns", names)) == names
    remedy = "Give a row for each row of X, and a column for each of get_feature_names_out()."
    require(named, f"transform gives shape {np.shape(features)} for {n} rows and {len(set(names))} names", remedy)
    require(
        np.isfinite(as_numbers(features)).all(),
        "transform gives NaN or infinity",
        "Infer missing values, or sum them out.",
    )
    shares = case.model.explained_variance(case.test)
    valid = list(shares.index) == names and ((shares >= 0) & (shares <= 1)).all(axis=None)
    require(valid, "explained_variance is not a share for each feature and view", "Leave it to the base class.")


def sample(case: EstimatorCase) -> None:
    """`sample` gives seeded draws of each view and keeps what is given, or raises NotImplementedError."""
    fullest = min(case.modelled, key=lambda name: pd.isna(cells(case.test[name])).mean())
    given = case.inputs | ({fullest: case.test[fullest]} if len(case.modelled) > 1 else {})
    for conditional in dict.fromkeys([bool(case.inputs), bool(given)]):
        options = {"given": given} if conditional else {}
        batch = (8, len(case.test[fullest])) if conditional else (8,)
        first, again = (case.call_or_skip("sample", case.model.sample, 8, **options, random_state=0) for _ in range(2))
        varies = False
        for name in case.modelled:
            wanted = (*batch, *np.shape(case.train[name])[1:])
            require(np.shape(first[name]) == wanted, f"draws of {name!r} have shape {np.shape(first[name])}", _UNITS)
            same = identical(first[name], again[name])
            require(same, f"the same random_state gives other draws of {name!r}", "Draw from that seed alone.")
            varies |= bool((pd.DataFrame(cells(first[name])).nunique() > 1).any())
            if conditional and name == fullest and name in given:
                for draw in first[name]:
                    _require_kept(given[name], cells(draw), f"sample changes the given entries of {name!r}")
            elif "bernoulli" in case.model.families_[name]:
                _require_binary(case, name, np.reshape(np.asarray(first[name]), (-1, *wanted[len(batch) :])))
        certain = conditional or not set(case.modelled) & set(case.of_family("gaussian"))
        require(varies or certain, "every draw is the same", "Give each draw its own random numbers.")


def likelihood(case: EstimatorCase) -> None:
    """`score_samples` is the log-likelihood of each row's observed entries, or raises NotImplementedError."""
    views = case.scored(case.test)
    found = case.call_or_skip("score_samples", case.model.score_samples, views)
    n = len(case.test[case.modelled[0]])
    valid = np.shape(found) == (n,) and np.isfinite(found).all()
    require(
        valid,
        f"score_samples of {n} rows is not {n} finite numbers",
        "Sum missing values out, and give a number a row.",
    )
    nothing = float(np.ravel(case.model.score_samples(unobserved(case, views)))[0])
    remedy = "Subtract log Z: a free energy or a pseudo-likelihood is no log-likelihood."
    require(abs(nothing) < 0.5, f"a row with nothing observed has log-likelihood {nothing:.3g}, not 0", remedy)


def score(case: EstimatorCase) -> None:
    """`score` is R squared against the training mean, so it is finite and at most 1."""
    found = case.call_or_skip("predict", case.model.score, case.test)
    require(np.isfinite(found) and found <= 1, f"score is {found}", "Give 1 - SSE / SSE of the training mean.")


def batches(case: EstimatorCase) -> None:
    """A row's results are deterministic, and depend on no other row; in a time series, on no later row."""
    found = difference(case.usual, case.answers(case.model, case.test), 0)
    require(not found, f"on a second call {found}", "Take any random numbers from a fixed seed, the same for each row.")
    if is_sequential(case.model):
        subsets = [(slice(3), "without the later rows"), (slice(1), "for the first row alone")]
    else:
        subsets = [(slice(None, None, -1), "with the rows reversed"), (slice(2, 3), "for one row alone")]
    for which, how in subsets:
        expected = {call: x[which] for call, x in case.usual.items()}
        found = difference(expected, case.answers(case.model, rows(case.test, which)), 1e-3)
        require(not found, f"{how}, {found}", "Take means, scales and stopping rules from the fit, not from the batch.")


def gaps(case: EstimatorCase) -> None:
    """A row with nothing observed has finite results, and an absent view is the same as one of NaN."""
    for call, x in case.answers(case.model, unobserved(case, case.test)).items():
        finite = np.isfinite(x) == np.isfinite(case.usual[call][0])
        require(finite.all(), f"{call} is not finite where nothing is observed", "Fall back on the model's marginals.")
    if len(case.scored(case.test)) - len(case.inputs) > 1:  # Otherwise there might be nothing left to pass.
        name = next(name for name in case.scored(case.test) if name in case.modelled)
        blank = case.answers(case.model, case.test | {name: with_missing_rows(case.test[name], slice(None))})
        found = difference(blank, case.answers(case.model, {n: x for n, x in case.test.items() if n != name}), 1e-3)
        require(not found, f"when {name!r} is absent and not NaN, {found}", "Treat both as missing.")


def saving(case: EstimatorCase) -> None:
    """A model that is saved and loaded, or pickled, gives the same results."""
    with tempfile.TemporaryDirectory() as folder:
        case.call_or_skip("save", case.model.save, Path(folder, "model.mvh"))
        copies = {"saving and loading": load(Path(folder, "model.mvh"), energy=list(set(_classes_in(case.model))))}
    try:
        pickled = pickle.dumps(case.model)
    except (AttributeError, pickle.PicklingError):  # Pickle can't name a lambda, or a class inside a function.
        pass
    else:
        copies["pickling"] = pickle.loads(pickled)
    for how, other in copies.items():
        changed = ["its class"] if type(other) is not type(case.model) else _changed_arguments(case.model, other)
        require(not changed, f"{how} changes {changed}", "Store each argument under its own name.")
        found = difference(case.usual, case.answers(other, case.test), 1e-6)
        require(
            not found, f"after {how}, {found}", "Keep all that is learned in the energy's nnx.Params and Variables."
        )


def refit(case: EstimatorCase) -> None:
    """A second fit with the same seed and data gives the same model, whatever state the first one left."""
    found = difference(case.usual, case.answers(case.model.fit(case.train), case.test), 1e-5)
    require(not found, f"after a second fit, {found}", "Start afresh in fit, and draw only from random_state.")


def units(case: EstimatorCase) -> None:
    """With `scale=True`, a change of a Gaussian view's units changes results only by those units."""
    names = case.of_family("gaussian")
    if not names or not case.model.get_params().get("scale", True):
        raise Inconclusive
    train, test = (
        {n: x * float(_FACTOR) if n in names else x for n, x in part.items()} for part in (case.train, case.test)
    )
    expected = dict(case.usual)
    for name in set(names) & set(case.modelled):
        call = f"predict of {name!r}"
        if call in expected:
            expected[call] = expected[call] * _FACTOR
        if "score_samples" in expected:
            varies = pd.DataFrame(cells(case.train[name])).nunique().to_numpy() > 1
            observed = np.isfinite(as_numbers(case.test[name]))[:, varies].sum(axis=1, keepdims=True)
            expected["score_samples"] = expected["score_samples"] - observed * np.log(_FACTOR)
    found = difference(expected, case.answers(clone(case.estimator).fit(train), test), 1e-3)
    remedy = "Fit in scaled units, and scale results back; a log-likelihood takes the Jacobian."
    require(not found, f"with {names} multiplied by {_FACTOR}, beyond what that explains, {found}", remedy)


def target(case: EstimatorCase) -> None:
    """With `target=`, `y` is that view and `predict` defaults to it, while `transform` never reads it."""
    params = case.estimator.get_params()
    if "target" not in params or len(case.train) < 2:
        raise Inconclusive
    name = next((name for name in case.train if str(name) == str(params["target"])), case.modelled[-1])
    X, others = (Views({n: x for n, x in part.items() if n != name}) for part in (case.train, case.test))
    split = [(np.arange(X.shape[0]),) * 2]  # One fold, which trains and scores on every row.
    options = {"return_estimator": True, "error_score": "raise"}
    estimator = clone(case.estimator).set_params(target=name)
    (case.labelled,) = case.call_or_skip("target", cross_validate, estimator, X, case.train[name], cv=split, **options)[
        "estimator"
    ]
    default = case.labelled.predict(others)
    named = case.labelled.predict(case.test, name)
    same = identical(default, named)
    require(same, f"predict(X) is not the prediction of the target {name!r}", "Default `view` to the target.")
    if name in case.of_family("categorical") and cells(named).shape[1] == 1:
        probabilities = as_numbers(case.labelled.predict_proba(others))
        likeliest = case.labelled.classes_[probabilities.argmax(1)]
        valid = np.allclose(probabilities.sum(axis=1), 1, atol=1e-4) and list(likeliest) == list(cells(named)[:, 0])
        require(valid, "predict_proba disagrees with predict", "Give rows that sum to 1, in the order of classes_.")
    if "transform" not in case.refusals:
        for views in case.test, case.test | {name: scrambled(case.test[name])}:
            pair = [{"transform": as_numbers(case.labelled.transform(part))} for part in (others, views)]
            found = difference(pair[0], pair[1], 0)
            require(not found, f"given the target's values, {found}", "Hide the target, or features leak the labels.")


def scrambled(x: Any) -> Any:
    """A view with its rows' values in reverse order, under the same ids."""
    return x.iloc[::-1].set_axis(x.index) if isinstance(x, pd.DataFrame) else x[::-1]


def with_missing_rows(x: Any, which: slice) -> Any:
    """A view with these rows missing."""
    missing = np.isin(np.arange(len(x)), np.arange(len(x))[which]).reshape(-1, *[1] * (x.ndim - 1))
    if isinstance(x, pd.DataFrame):
        return x.mask(np.broadcast_to(missing, x.shape))
    return np.where(missing, np.nan, x if x.dtype.kind in "biuf" else x.astype(object))


def unobserved(case: EstimatorCase, views: Tables) -> Tables:
    """One row, in which only the model's inputs are known."""
    return {
        name: x if name in case.inputs else with_missing_rows(x, slice(None)) for name, x in rows(views, [0]).items()
    }


def _require_binary(case: EstimatorCase, name: Name, draws: np.ndarray) -> None:
    """Require draws of the columns that were 0 or 1 in training to be 0 or 1."""
    seen = as_numbers(case.train[name])
    binary = (np.isin(seen, (0, 1)) | np.isnan(seen)).all(axis=0) & np.isfinite(seen).any(axis=0)
    others = np.setdiff1d(as_numbers(draws)[:, binary], (0, 1))
    require(not others.size, f"draws of 0/1 columns of {name!r} include {others[:3]}", "Give draws, not means.")


def _require_like(case: EstimatorCase, name: Name, found: Any, call: str) -> None:
    """Require a result to have the view's shape, ids and columns, and a value in every column seen in training."""
    view = case.test[name]
    require(
        np.shape(found) == view.shape, f"{call} gives shape {np.shape(found)} for {name!r}, not {view.shape}", _UNITS
    )
    if isinstance(view, pd.DataFrame):
        labelled = isinstance(found, pd.DataFrame) and all(map(pd.Index.equals, found.axes, view.axes))
        require(labelled, f"{call} loses the ids or columns of {name!r}", _UNITS)
    known = ~pd.isna(cells(case.train[name])).all(axis=0)
    valid = not pd.isna(cells(found)[:, known]).any() and not np.isinf(as_numbers(found)).any()
    require(
        valid,
        f"{call} gives NaN or infinity in {name!r}",
        "Infer missing values, or sum them out; never compute with NaN.",
    )


def _require_kept(given: Any, found: np.ndarray, fault: str) -> None:
    """Require the observed entries of `given` to be in `found`, unchanged."""
    observed = ~pd.isna(cells(given))
    require(np.all(cells(given)[observed] == found[observed]), fault, "Copy them from the input, bit for bit.")


def _changed_arguments(before: Any, after: Any) -> list[str]:
    """The constructor arguments that differ. Only plain values count, as others may be copies that compare unequal."""
    old = before.get_params()
    new = after.get_params()
    return [key for key, x in old.items() if isinstance(x, int | float | str | None) and key in new and new[key] != x]


def _classes_in(value: Any) -> Iterator[type]:
    """Every class that loading might need to be given."""
    yield value if isinstance(value, type) else type(value)
    if hasattr(value, "get_params") and not isinstance(value, type):
        value = value.get_params(deep=False)
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        yield from _classes_in(item)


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
