"""The arguments of the public calls, checked and put in one form.

Whether scikit-learn should treat a model as a classifier before it has been fitted.
"""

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

_BY_POSITION = (
    "scikit-learn's splitters, scorers and pipelines pair rows by position: for those, pass"
    " y.reindex(mvh.Views(X).index)."
)


class Input(NamedTuple):
    """The caller's views, matched to a model's."""

    tables: dict[Name, Table]
    n_rows: int
    ids: pd.Index | None


def read(schema: Schema, X: Any, y: Any, ignore: Collection[Name | None]) -> Input:
    """Match `X` and `y` to a fitted model's views. Those in `ignore` give their ids and nothing else."""
    inputs = [name for name in schema.views if name != schema.target]
    views = join({inputs[0]: X} if len(inputs) == 1 and is_one_view(X) else X, y, schema.target)
    if not views.shape[0]:
        raise ValueError("The views have no rows.")
    tables, notes = schema.match(views, ignore)
    for note in notes:
        warnings.warn(f"{note} Check the column names.", FitWarning, stacklevel=4)
    return Input(tables, views.shape[0], views.index)


def join(X: Any, y: Any, target: Name | None) -> Views:
    """The views of `X`, with `y` as the target's if both are given."""
    views = Views(X)
    if target is None or y is None:
        return views
    target = next((name for name in views if str(name) == str(target)), target)
    joined = views._with(target, y) if isinstance(X, Views) else Views({**named(X), target: y})
    may_be_a_fold = isinstance(X, Views | pd.DataFrame | pd.Series) and isinstance(y, pd.DataFrame | pd.Series)
    if may_be_a_fold and len(y) == views.shape[0] < joined.shape[0]:
        warnings.warn(f"y has as many rows as X, but some other ids. {_BY_POSITION}", FitWarning, stacklevel=3)
    return joined


def check_order(features: Any, y: Any) -> None:
    """Warn if the next step of a pipeline would pair these features with other rows' labels."""
    if not (isinstance(features, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame)):
        return
    if len(y) == len(features) and not y.index.equals(features.index) and y.index.isin(features.index).all():
        warnings.warn(f"y has the ids of X in another order. {_BY_POSITION}", FitWarning, stacklevel=4)


def as_seed(random_state: Any) -> int:
    """A seed that NumPy and JAX both accept."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    if isinstance(random_state, int | np.integer) and random_state >= 0:
        return int(random_state) if random_state < 2**31 else as_seed(np.random.default_rng(int(random_state)))
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int(check_random_state(random_state).randint(2**31 - 1))
    raise ValueError(f"random_state must be None, a non-negative integer or a NumPy generator; got {random_state!r}.")


def will_classify(target: object, families: Any) -> bool:
    """Whether an unfitted model with these arguments is expected to take its target as one column of classes.

    scikit-learn asks this to choose between stratified and plain folds. It then stratifies any `y` of whole numbers,
    which fails for amounts such as prices. Tags are given no data, so `y` is looked for in the function that asks.
    """
    if target is None:
        return False
    if isinstance(families, Mapping):
        families = next((family for view, family in families.items() if str(view) == str(target)), None)
    if isinstance(families, str):
        return families.lower() in ("categorical", "bernoulli")
    if families is not None:
        return families is Categorical or isinstance(families, Categorical)
    if (y := _target_being_split()) is None:
        return True
    table = Views({"y": y})._tables["y"]
    return table.width == 1 and (table.dtypes[0].kind not in "iuf" or looks_like_classes(table))


def _target_being_split() -> Any:
    """The `y` of the nearest caller in `sklearn.model_selection`; None if there is none."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("sklearn.model_selection") and "y" in frame.f_locals:
            return frame.f_locals["y"]
        frame = frame.f_back
    return None
