"""An estimator under test: its data, its fit, and its results as plain arrays. Only its public methods are called."""

import copy
import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from mvh.data.containers import Name
from mvh.data.views import Views
from mvh.errors import DivergenceError
from mvh.evaluation.trial import hold_out
from mvh.testing.checklist import Fault, Inconclusive, attempts, summary
from mvh.testing.estimator_data import LABEL, candidate_views

Tables = dict[Name, Any]
"""View name -> a DataFrame or a dense array."""
Answers = dict[str, np.ndarray]
"""The description of a call -> its result, `(rows, columns)`."""
_MOST_TEST_ROWS = 24
_MOST_DIVERGENCES = 4
"""The search for data ends after this many diverged fits. Each costs a whole fit, and by then 0/1 data was tried."""


class EstimatorCase:
    """The state that the checks of one estimator share.

    Args:
        estimator: the caller's estimator, which is never changed.
        X: the views to try it on, or None to search for synthetic ones that it accepts.
        seed: seeds the data, and the estimator if it has no seed of its own.

    Attributes:
        train: the training rows of each view. It is set by `fit`, as are the next three.
        test: the held-out rows.
        passed: the copy of `train` that the model was given, to see whether the model changes it.
        model: the fitted estimator.
        labelled: the estimator as fitted with a target. It is set by the check `target`.
        refusals: call -> the message of its NotImplementedError, for the calls that the model doesn't support.
    """

    labelled: Any

    def __init__(self, estimator: Any, X: Any, seed: int) -> None:
        self.given = estimator
        self.X = X
        self.seed = seed
        self.refusals: dict[str, str] = {}

    @functools.cached_property
    def estimator(self) -> Any:
        """An unfitted, seeded copy that writes no checkpoint, shows no progress bar, and has any target it needs."""
        copied = clone(self.given)
        params = copied.get_params(deep=False)
        changes: dict[str, Any] = {"checkpoint": None, "progress": False}
        if not isinstance(params.get("random_state"), numbers.Integral):
            changes["random_state"] = self.seed
        if copied.__sklearn_tags__().target_tags.required and params.get("target") is None:
            changes["target"] = LABEL if self.X is None else list(Views(self.X))[-1]
        return copied.set_params(**{name: value for name, value in changes.items() if name in params})

    def fit(self) -> Any:
        """Fit on the first data that the estimator accepts, and return what its own `fit` returned."""
        errors: list[Exception] = []
        candidates = attempts(functools.partial(candidate_views, self.estimator, self.seed), errors)
        for views in map(Views, candidates if self.X is None else [self.X]):
            held_out = hold_out([self.estimator], views, self.seed)
            self.train = tables(views[~held_out])
            self.test = tables(views[held_out][:_MOST_TEST_ROWS])
            self.model = clone(self.estimator)
            self.passed = copy.deepcopy(self.train)
            try:
                return self.model.fit(self.passed)
            except Warning:  # The caller has turned warnings into errors. That doesn't mean other data is needed.
                raise
            except Exception as error:
                errors.append(error)
            if sum(isinstance(error, DivergenceError) for error in errors) == _MOST_DIVERGENCES:
                break
        found = " Then ".join(list(dict.fromkeys(map(summary, errors)))[:3])
        if self.X is not None:
            raise Fault(f"fitting on most of X raised {found} Mend that, or pass other views.") from errors[0]
        raise Fault(
            f"it could not be fitted on any of {len(errors)} small data sets with missing values. {found} Mend"
            " that or, if it needs data of a particular kind, pass some: check_estimator(estimator, X)."
        ) from errors[0]

    @property
    def inputs(self) -> Tables:
        """The test rows of the views that the model conditions on, and never predicts."""
        return {name: self.test[name] for name in getattr(self.model, "inputs_", ())}

    @property
    def modelled(self) -> list[Name]:
        """The names of the views that are not inputs."""
        return [name for name in self.train if name not in self.inputs]

    def of_family(self, family: str) -> list[Name]:
        """The views that are wholly of this family."""
        return [name for name, found in self.model.families_.items() if found == family]

    def call_or_skip(self, call: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call one of the model's methods. If it is unsupported, record that under `call` and skip the check."""
        try:
            return method(*arguments, **options)
        except NotImplementedError as error:
            self.refusals[call] = str(error)
            raise Inconclusive from error

    def scored(self, views: Tables) -> Tables:
        """The views to take a likelihood of: the Gaussian ones if there are any, since some models take no others."""
        gaussian = [name for name in self.of_family("gaussian") if name in self.modelled] or self.modelled
        return {name: x for name, x in views.items() if name in gaussian or name in self.inputs}

    def answers(self, model: Any, views: Tables) -> Answers:
        """Description -> result, for every deterministic call that is supported. Predictions are standardised."""
        found = {}
        for name in self.modelled if "predict" not in self.refusals else ():
            if name in self.of_family("categorical"):
                probabilities = model.predict_proba(views, name)
                found[f"predict_proba of {name!r}"] = as_numbers(
                    np.hstack(probabilities) if isinstance(probabilities, list) else probabilities
                )
            else:
                found[f"predict of {name!r}"] = as_numbers(model.predict(views, name)) / self.column_std(name)
        if "transform" not in self.refusals:
            found["transform"] = as_numbers(model.transform(views))
        if "score_samples" not in self.refusals:
            found["score_samples"] = as_numbers(model.score_samples(self.scored(views)))
        return found

    @functools.cached_property
    def usual(self) -> Answers:
        """The fitted model's `answers` on the test rows, with which the checks compare other results."""
        return self.answers(self.model, self.test)

    def column_std(self, name: Name) -> np.ndarray:
        """Each column's standard deviation in the training rows, or 1 if the column doesn't vary."""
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
    """A view or a result as a matrix, `(rows, columns)`."""
    return np.asarray(x).reshape(len(x), -1)


def as_numbers(x: Any) -> np.ndarray:
    """`cells` as floats, with NaN for text."""
    found = cells(x)
    if found.dtype.kind in "biuf":
        return found.astype(float)
    return np.vectorize(lambda v: v if isinstance(v, numbers.Real | np.bool_) else np.nan, [float])(found)


def identical(first: Any, second: Any) -> bool:
    """Whether two views or results hold the same values, and are missing in the same places."""
    return pd.DataFrame(cells(first)).equals(pd.DataFrame(cells(second)))


def difference(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray], tolerance: float) -> str | None:
    """A clause that describes the first result that differs by more than the tolerance, or None if none does."""
    for call, a in first.items():
        b = second[call]
        if a.shape != b.shape:
            return f"{call} has shape {b.shape} in place of {a.shape}"
        if not np.allclose(a, b, rtol=0, atol=tolerance * max(1, _scale(call, a)), equal_nan=True):
            return f"{call} changes by {np.max(np.where(np.isnan(a) & np.isnan(b), 0, np.abs(a - b))):.3g}"
    return None


def _scale(call: str, answer: np.ndarray) -> float:
    """The unit of a result's tolerance. Predictions are standardised; other results round in proportion to size."""
    return 1 if call.startswith("predict") else 0.1 * np.abs(answer[np.isfinite(answer)]).max(initial=0)
