"""An estimator on trial: its data, its fit, and its answers as plain numbers. Only public calls are made."""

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
from mvh.testing.checklist import Fault, Inconclusive, summary
from mvh.testing.guessing import attempts
from mvh.testing.stand_ins import LABEL, stand_ins

Tables = dict[Name, Any]
Answers = dict[str, np.ndarray]
_MOST_TEST_ROWS = 24
_MOST_DIVERGENCES = 4
"""Each costs a whole fit, and by then 0/1 data has been tried."""


class Trial:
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
