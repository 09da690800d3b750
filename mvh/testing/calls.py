"""Checks on what each call of a fitted estimator returns."""

from typing import Any

import numpy as np
import pandas as pd

from mvh.data.containers import Name
from mvh.testing.checklist import require
from mvh.testing.fitted import Tables, Trial, as_numbers, cells, difference, identical, rows

_FAR = 30
"""A prediction this many training deviations from the training mean is in the wrong units."""
_UNITS = "Give results in the caller's units, in the shape of the view, with its ids and columns."


def predict(t: Trial) -> None:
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


def own_values(t: Trial) -> None:
    """`predict` never reads the view that it predicts."""
    for name in t.modelled:
        others = {other: x for other, x in t.test.items() if other != name}
        first = t.ask("predict", t.model.predict, t.test, name)
        for views in [t.test | {name: scrambled(t.test[name])}, *([others] if others else [])]:
            same = identical(first, t.model.predict(views, name))
            remedy = "Hide the view before inferring it; `impute` is the call that uses its observed entries."
            require(same, f"the prediction of {name!r} depends on that view's own values", remedy)


def impute(t: Trial) -> None:
    """`impute` fills every gap and leaves observed entries untouched, or raises NotImplementedError."""
    views = t.test | {name: blanked(t.test[name], slice(i, None, 5)) for i, name in enumerate(t.modelled[:5])}
    filled = t.ask("impute", t.model.impute, views)
    for name in t.modelled:
        _require_like(t, name, filled[name], "impute")
        _require_kept(views[name], cells(filled[name]), f"impute changes observed entries of {name!r}")


def deviations(t: Trial) -> None:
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


def transform(t: Trial) -> None:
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


def sample(t: Trial) -> None:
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


def likelihood(t: Trial) -> None:
    """`score_samples` is the log-likelihood of each row's observed entries, or raises NotImplementedError."""
    views = t.scored(t.test)
    found, n = t.ask("score_samples", t.model.score_samples, views), len(t.test[t.modelled[0]])
    sound = np.shape(found) == (n,) and np.isfinite(found).all()
    require(sound, f"score_samples of {n} rows is not {n} finite numbers", "Sum gaps out, and give a number a row.")
    nothing = float(np.ravel(t.model.score_samples(unobserved(t, views)))[0])
    remedy = "Subtract log Z: a free energy or a pseudo-likelihood is no log-likelihood."
    require(abs(nothing) < 0.5, f"a row with nothing observed has log-likelihood {nothing:.3g}, not 0", remedy)


def score(t: Trial) -> None:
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


def unobserved(t: Trial, views: Tables) -> Tables:
    """One row, in which only the model's inputs are known."""
    return {name: x if name in t.inputs else blanked(x, slice(None)) for name, x in rows(views, [0]).items()}


def _require_binary(t: Trial, name: Name, draws: np.ndarray) -> None:
    seen = as_numbers(t.train[name])
    binary = (np.isin(seen, (0, 1)) | np.isnan(seen)).all(axis=0) & np.isfinite(seen).any(axis=0)
    strange = np.setdiff1d(as_numbers(draws)[:, binary], (0, 1))
    require(not strange.size, f"draws of 0/1 columns of {name!r} include {strange[:3]}", "Give draws, not means.")


def _require_like(t: Trial, name: Name, found: Any, call: str) -> None:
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
