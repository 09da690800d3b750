"""Interpreting the arguments of a model's public methods: `X`, `y` and `random_state`."""

import dataclasses
import inspect
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from mvh.data.containers import Name, Table
from mvh.data.messages import listing
from mvh.data.views import Views, is_one_view, named
from mvh.errors import FitWarning
from mvh.estimators.checks import warn
from mvh.families import Categorical
from mvh.families.ordinal import Ordinal
from mvh.schema.named_columns import column_names, resolve, separate
from mvh.schema.schema import Ignored, Schema
from mvh.schema.survey import looks_like_classes
from mvh.training import multihost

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


def read(schema: Schema, X: Any, y: Any, ignore: Ignored) -> Input:
    """Match the caller's views and their columns to those of a fitted model.

    Args:
        schema: The model's schema.
        X: The views. A single table needs no name if the model has only one view besides the target.
        y: The target view, or None.
        ignore: Views and columns whose values are not to be read. Their rows still count, and give their ids.

    Returns:
        The matched views.
    """
    predictors = [name for name in schema.table_names if name != schema.target]
    if len(predictors) == 1 and is_one_view(X):
        X = {predictors[0]: X}
    views = join(X, y, schema.target)
    if not views.shape[0]:
        raise ValueError("The views have no rows.")
    tables, notes = schema.match(views, ignore)
    for note in notes:
        warn(f"{note} Check the column names.")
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


def training_views(X: Any, y: Any, target: Name | None, named: Collection[object]) -> Views:
    """Combine the arguments of `fit`, and make a view of each column that is `named`, such as the target.

    If `y` is given, a column of `X` with the target's name is replaced by it, unless the two clearly differ.
    """
    views = join(X, y, target)
    if target is not None and y is not None:
        name = resolve(target, views)
        others = {key: table for key, table in views._tables.items() if key != name}
        copies = [key for key, table in others.items() if _holds(table, str(name), views._tables[name])]
        if len(copies) > 1 or any(others[key].width == 1 for key in copies):
            raise ValueError(
                f"The target {name!r} is also a column of {listing(copies)}, from which it would be predicted. Leave"
                " it out of X."
            )
        for key in copies:
            rest, column = separate(object.__new__(Views)._set([others[key]]), [name])._tables.values()
            labels = dataclasses.replace(views._tables[name], name=column.name, shape=(), columns=column.columns)
            views = object.__new__(Views)._set([*(others | {key: rest}).values(), labels], views._notes)
    return separate(views, named)


def _holds(table: Table, name: str, y: Table) -> bool:
    """Whether a table has a column of this name that is `y`: by the name of y's column, or by their values."""
    if y.width != 1 or name not in column_names(table):
        return False
    own, given = table.labels(np.array([column_names(table).index(name)])), y.labels(np.zeros(1, int))
    is_same = column_names(y) == [name] or bool(np.all((own == given) | pd.isna(own) | pd.isna(given)))
    return all(multihost.gather(is_same, "the target's column"))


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
        by_column = [pair for value in families.values() if isinstance(value, Mapping) for pair in value.items()]
        family = next((value for name, value in [*families.items(), *by_column] if str(name) == str(target)), None)
    is_ordinal = family is Ordinal or isinstance(family, Ordinal) or str(family).lower() == "ordinal"
    if isinstance(family, str) and not is_ordinal:
        return family.lower() in ("categorical", "bernoulli")
    if family is not None and not is_ordinal:
        return family is Categorical or isinstance(family, Categorical)
    y = _target_being_split()
    if y is None:
        return not is_ordinal
    table = Views({"y": y})._tables["y"]
    return table.width == 1 and (table.dtypes[0].kind not in "iuf" or (not is_ordinal and looks_like_classes(table)))


def _target_being_split() -> Any:
    """Return the variable `y` of the nearest caller in `sklearn.model_selection`, or None if there is none."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("sklearn.model_selection") and "y" in frame.f_locals:
            return frame.f_locals["y"]
        frame = frame.f_back
    return None
