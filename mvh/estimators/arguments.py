"""Interpreting the arguments of a model's public methods: `X`, `y` and `random_state`."""

import inspect
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from mvh.data.containers import Name, Table
from mvh.data.views import Views, is_one_view, named
from mvh.errors import FitWarning
from mvh.families import Categorical
from mvh.schema.schema import Schema
from mvh.schema.survey import looks_like_classes

Seed = int | np.integer | np.random.Generator | np.random.RandomState | None
"""What a `random_state` argument may be."""

_BY_POSITION = (
    "scikit-learn's splitters, scorers and pipelines pair rows by position: for those, pass"
    " y.reindex(mvh.Views(X).index)."
)


class Input(NamedTuple):
    """The caller's views, matched to those of a fitted model but not yet encoded.

    Attributes:
        tables: The views that were passed, under their training names.
        n_rows: The number of rows.
        ids: The rows' ids, or None if they have none.
    """

    tables: dict[Name, Table]
    n_rows: int
    ids: pd.Index | None


def read(schema: Schema, X: Any, y: Any, ignore: Collection[Name | None]) -> Input:
    """Match the caller's views and their columns to those of a fitted model.

    Args:
        schema: The model's schema.
        X: The views. A single table needs no name if the model has only one view besides the target.
        y: The target view, or None.
        ignore: Views whose values are not to be read. Their rows still count, and give their ids.

    Returns:
        The matched views.
    """
    predictors = [name for name in schema.views if name != schema.target]
    if len(predictors) == 1 and is_one_view(X):
        X = {predictors[0]: X}
    views = join(X, y, schema.target)
    if not views.shape[0]:
        raise ValueError("The views have no rows.")
    tables, notes = schema.match(views, ignore)
    for note in notes:
        warnings.warn(f"{note} Check the column names.", FitWarning, stacklevel=4)
    return Input(tables, views.shape[0], views.index)


def join(X: Any, y: Any, target: Name | None) -> Views:
    """Combine `X` and `y` in one `Views`, with `y` as the view `target`. Without a target, `y` is ignored."""
    views = Views(X)
    if target is None or y is None:
        return views
    target = next((name for name in views if str(name) == str(target)), target)
    joined = views._with(target, y) if isinstance(X, Views) else Views({**named(X), target: y})
    # If X and y were in different orders, a scikit-learn splitter gives folds of equal length but with other ids.
    may_be_a_fold = isinstance(X, Views | pd.DataFrame | pd.Series) and isinstance(y, pd.DataFrame | pd.Series)
    if may_be_a_fold and len(y) == views.shape[0] < joined.shape[0]:
        warnings.warn(f"y has as many rows as X, but some other ids. {_BY_POSITION}", FitWarning, stacklevel=3)
    return joined


def check_order(features: Any, y: Any) -> None:
    """Warn if the next step of a pipeline would pair these features with the labels of other rows."""
    if not (isinstance(features, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame)):
        return
    if len(y) == len(features) and not y.index.equals(features.index) and y.index.isin(features.index).all():
        warnings.warn(f"y has the ids of X in another order. {_BY_POSITION}", FitWarning, stacklevel=4)


def as_seed(random_state: Seed) -> int:
    """Convert a `random_state` argument to an integer below 2**31, which NumPy and JAX both accept as a seed.

    A generator is advanced, and None draws from NumPy's global generator.

    >>> as_seed(7)
    7
    """
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    if isinstance(random_state, int | np.integer) and random_state >= 0:
        return int(random_state) if random_state < 2**31 else as_seed(np.random.default_rng(int(random_state)))
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int(check_random_state(random_state).randint(2**31 - 1))
    raise ValueError(f"random_state must be None, a non-negative integer or a NumPy generator; got {random_state!r}.")


def will_classify(target: Name | None, families: Any) -> bool:
    """Guess whether an unfitted model with these arguments will take its target as one column of class labels.

    scikit-learn asks this to choose between stratified and plain folds. For a classifier it stratifies any `y` of whole
    numbers, which fails for amounts such as prices. An estimator's tags are computed without data, so if `families`
    doesn't decide the matter, `y` is looked for in the scikit-learn function that is asking.
    """
    if target is None:
        return False
    family = families
    if isinstance(families, Mapping):
        family = next((value for view, value in families.items() if str(view) == str(target)), None)
    if isinstance(family, str):
        return family.lower() in ("categorical", "bernoulli")
    if family is not None:
        return family is Categorical or isinstance(family, Categorical)
    y = _target_being_split()
    if y is None:
        return True
    table = Views({"y": y})._tables["y"]
    return table.width == 1 and (table.dtypes[0].kind not in "iuf" or looks_like_classes(table))


def _target_being_split() -> Any:
    """Return the variable `y` of the nearest caller in `sklearn.model_selection`, or None if there is none."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("sklearn.model_selection") and "y" in frame.f_locals:
            return frame.f_locals["y"]
        frame = frame.f_back
    return None
