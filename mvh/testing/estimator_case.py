"""Small data sets to try an estimator on, the most demanding first. All are driven by two factors, and have gaps.

An estimator on trial: its data, its fit, and its answers as plain numbers. Only public calls are made.
"""

import copy
import functools
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import get_tags

from mvh.data.containers import Name
from mvh.data.views import Views
from mvh.errors import DivergenceError
from mvh.evaluation.trial import hold_out
from mvh.families import Family
from mvh.testing.checklist import IMAGE, Fault, Inconclusive, attempts, summary, view_names

ROWS = 60
LABEL = "label"
_KINDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "real": lambda x: x + 8,
    "counts": lambda x: np.round(np.exp(x / 3)).clip(0, 4),
    "binary": lambda x: 1.0 * (x > 0),
    "signs": np.sign,
}
_WIDTH = (4,)


def stand_ins(estimator: Any, seed: int, wanted: Sequence[Name]) -> Iterator[dict[Name, Any]]:
    """Views that the estimator might take. `wanted` are the names of views that it was seen to ask for."""
    name = estimator.get_params(deep=False).get("sequences")
    for views in _measurements(estimator, seed, wanted):
        yield ({} if name is None else {name: np.arange(ROWS) // 25}) | views


def _measurements(estimator: Any, seed: int, wanted: Sequence[Name]) -> Iterator[dict[Name, Any]]:
    params, tags = estimator.get_params(deep=False), get_tags(estimator).input_tags
    families, target = params.get("families"), params.get("target")
    if not wanted and not families and tags.two_d_array:
        views = awkward(seed, odd_units=params.get("scale", True), image=IMAGE if tags.three_d_array else (2, 2))
        label = views.pop(LABEL)
        yield views | {LABEL if target is None else target: label}
    families = families if isinstance(families, Mapping) else dict.fromkeys([*wanted, "x", "y", target], families)
    named = [name for name in dict.fromkeys([*wanted, *_named_in(params)]) if name != target]
    shapes = [IMAGE] if tags.three_d_array else [_WIDTH, IMAGE]
    for shape, names, kind in itertools.product(shapes, view_names(named), _KINDS):
        names = list(dict.fromkeys([*names, *([] if target is None else [target])]))
        own = {name: f.unit_shape if isinstance(f := families.get(name), Family) else shape for name in names}
        yield _plain(own, kind, seed)


def awkward(seed: int, *, odd_units: bool = True, image: tuple[int, int] = (2, 2)) -> dict[Name, Any]:
    """Gaps, missing rows, shuffled ids, awkward names, odd units, constant and empty columns, an image and labels."""
    rng = np.random.default_rng(seed)
    z, ids = rng.normal(size=(ROWS, 2)), pd.Index([f"{i:03}" for i in range(ROWS)], name="id")

    def columns(loadings: Any) -> np.ndarray:
        return z @ loadings + 0.2 * rng.normal(size=(ROWS, len(loadings[0]))) + 12

    a = pd.DataFrame(columns([[1, 0, 1, -1], [0, 1, 1, 2]]), ids, ["a0", "a1", "a2", "a3"])
    a = a.assign(flat=2.5, blank=np.nan)
    a = a.assign(a0=1e7 * a["a0"], a1=1e9 + a["a1"]) if odd_units else a
    a.iloc[::7, 2] = np.nan
    b = pd.DataFrame(columns([[2, 1, -1], [1, -1, 0.5]]), ids, ["b0", "b1", 2]).assign(flag=z.sum(axis=1) > 0)
    pixels = columns(np.indices(image).reshape(2, -1) / (max(image) - 1) * 2 - 0.7)
    pixels[:, -1] = 1
    label = pd.DataFrame({"kind": np.where(z[:, 0] > 0, "high", "low")}, ids)
    label.iloc[3::10] = None
    b = b.iloc[::-1].drop(["005", "055"])
    return {**Views({"größe/a": a, 0: b}), "shared": pixels.reshape(ROWS, *image), LABEL: label}


def _plain(shapes: Mapping[Name, tuple[int, ...]], kind: str, seed: int) -> dict[Name, Any]:
    rng = np.random.default_rng(seed)
    z, views = rng.normal(size=(ROWS, 2)), {}
    for i, (name, shape) in enumerate(shapes.items()):
        signal = np.tensordot(z, rng.normal(size=(2, *shape)), 1)
        views[name] = _KINDS[kind](signal + 0.3 * rng.normal(size=signal.shape))
        views[name][i % 11 :: 11] = np.nan
    return views


def _named_in(params: Mapping[str, Any]) -> list[Name]:
    """The views that an estimator's arguments mention."""
    return [name for key in ("families", "n_private") if isinstance(params.get(key), Mapping) for name in params[key]]


Tables = dict[Name, Any]
Answers = dict[str, np.ndarray]
_MOST_TEST_ROWS = 24
_MOST_DIVERGENCES = 4
"""Each costs a whole fit, and by then 0/1 data has been tried."""


class EstimatorCase:
    """`train`, `test` and `model` exist once `fit` has run."""

    labelled: Any
    """The model as fitted with a target."""

    def __init__(self, estimator: Any, X: Any, seed: int) -> None:
        self.given, self.X, self.seed = estimator, X, seed
        self.refusals: dict[str, str] = {}
        """The calls that the model can't answer, and what it said."""

    @functools.cached_property
    def estimator(self) -> Any:
        """A seeded copy that writes no file and shows no bar, and has a target if it needs one."""
        copied = clone(self.given)
        params = copied.get_params(deep=False)
        changes: dict[str, Any] = {"checkpoint": None, "progress": False}
        if not isinstance(params.get("random_state"), numbers.Integral):
            changes["random_state"] = self.seed
        if copied.__sklearn_tags__().target_tags.required and params.get("target") is None:
            changes["target"] = LABEL if self.X is None else list(Views(self.X))[-1]
        return copied.set_params(**{name: value for name, value in changes.items() if name in params})

    def fit(self) -> Any:
        """Fit on the first data that the estimator takes, and return what its `fit` did."""
        errors: list[Exception] = []
        guesses = attempts(functools.partial(stand_ins, self.estimator, self.seed), errors)
        for views in map(Views, guesses if self.X is None else [self.X]):
            held = hold_out([self.estimator], views, self.seed)
            self.train, self.test = tables(views[~held]), tables(views[held][:_MOST_TEST_ROWS])
            self.model, self.passed = clone(self.estimator), copy.deepcopy(self.train)
            try:
                return self.model.fit(self.passed)
            except Warning:  # The caller has made it an error, and it says nothing of what data would do.
                raise
            except Exception as error:
                errors.append(error)
            if sum(isinstance(error, DivergenceError) for error in errors) == _MOST_DIVERGENCES:
                break
        found = " Then ".join(list(dict.fromkeys(map(summary, errors)))[:3])
        if self.X is not None:
            raise Fault(f"fitting on most of X raised {found} Mend that, or pass other views.") from errors[0]
        raise Fault(
            f"it could not be fitted on any of {len(errors)} small data sets with gaps. {found} Mend that or, if it"
            " needs data of a particular kind, pass some: check_estimator(estimator, X)."
        ) from errors[0]

    @property
    def inputs(self) -> Tables:
        """The test rows of the views that the model conditions on, and never predicts."""
        return {name: self.test[name] for name in getattr(self.model, "inputs_", ())}

    @property
    def modelled(self) -> list[Name]:
        """The other views."""
        return [name for name in self.train if name not in self.inputs]

    def of_family(self, family: str) -> list[Name]:
        """The views that are wholly of this family."""
        return [name for name, found in self.model.families_.items() if found == family]

    def ask(self, call: str, question: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The model's answer. If it has none, the running check ends there."""
        try:
            return question(*arguments, **options)
        except NotImplementedError as error:
            self.refusals[call] = str(error)
            raise Inconclusive from error

    def scored(self, views: Tables) -> Tables:
        """The views to take a likelihood of: the Gaussian ones if there are any, since some models take no others."""
        gaussian = [name for name in self.of_family("gaussian") if name in self.modelled] or self.modelled
        return {name: x for name, x in views.items() if name in gaussian or name in self.inputs}

    def answers(self, model: Any, views: Tables) -> Answers:
        """Call -> its result, for every deterministic call that is answered, as numbers of order 1."""
        found = {}
        for name in self.modelled if "predict" not in self.refusals else ():
            if name in self.of_family("categorical"):
                chances = model.predict_proba(views, name)
                found[f"predict_proba of {name!r}"] = as_numbers(
                    np.hstack(chances) if isinstance(chances, list) else chances
                )
            else:
                found[f"predict of {name!r}"] = as_numbers(model.predict(views, name)) / self.spread(name)
        if "transform" not in self.refusals:
            found["transform"] = as_numbers(model.transform(views))
        if "score_samples" not in self.refusals:
            found["score_samples"] = as_numbers(model.score_samples(self.scored(views)))
        return found

    @functools.cached_property
    def usual(self) -> Answers:
        """The model's answers on the test rows."""
        return self.answers(self.model, self.test)

    def spread(self, name: Name) -> np.ndarray:
        """Each column's standard deviation in training, or 1 if it has none."""
        found = pd.DataFrame(as_numbers(self.train[name])).std().to_numpy()
        return np.where(found > 0, found, 1)


def tables(views: Views) -> Tables:
    """Each view as a DataFrame or a dense array, with its rows in the joined order."""
    found = {name: x.toarray() if hasattr(x, "toarray") else x for name, x in views.items()}
    return {name: x.to_frame() if isinstance(x, pd.Series) else x for name, x in found.items()}


def rows(views: Tables, which: Any) -> Tables:
    """Some rows of every view."""
    return {name: x.iloc[which] if isinstance(x, pd.DataFrame) else x[which] for name, x in views.items()}


def cells(x: Any) -> np.ndarray:
    """A view or a result as a matrix."""
    return np.asarray(x).reshape(len(x), -1)


def as_numbers(x: Any) -> np.ndarray:
    """`cells` as floats, with NaN for text."""
    if (found := cells(x)).dtype.kind in "biuf":
        return found.astype(float)
    return np.vectorize(lambda v: v if isinstance(v, numbers.Real | np.bool_) else np.nan, [float])(found)


def identical(first: Any, second: Any) -> bool:
    """Whether two views or results hold the same values and gaps."""
    return pd.DataFrame(cells(first)).equals(pd.DataFrame(cells(second)))


def difference(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray], tolerance: float) -> str | None:
    """Words for the first answer that differs, if one does."""
    for call, a in first.items():
        b = second[call]
        if a.shape != b.shape:
            return f"{call} has shape {b.shape} in place of {a.shape}"
        if not np.allclose(a, b, rtol=0, atol=tolerance * max(1, _scale(call, a)), equal_nan=True):
            return f"{call} changes by {np.max(np.where(np.isnan(a) & np.isnan(b), 0, np.abs(a - b))):.3g}"
    return None


def _scale(call: str, answer: np.ndarray) -> float:
    """Predictions are already in deviations. Other answers are rounded in proportion to their size."""
    return 1 if call.startswith("predict") else 0.1 * np.abs(answer[np.isfinite(answer)]).max(initial=0)
